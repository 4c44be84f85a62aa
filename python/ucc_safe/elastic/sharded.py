"""`ShardedState`: state that is lost with its rank, and so is kept in distributed checkpoints."""

import io
import os
import re
import secrets
import shutil
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from .snapshot import Snapshot
from .state import State, is_stateful

_NAME = re.compile(r"commit-(\d+)-[0-9a-f]{8}")


class ShardedState(State):
    """For FSDP2 and tensor parallelism. A commit is a checkpoint in the shared `folder`.

    A sharded model is tied to its groups, so the training function makes it anew and calls `load`.
    """

    def __init__(self, folder: str | os.PathLike[str], /, **items: Any) -> None:
        super().__init__(**items)
        self._folder = Path(folder)
        self._initial = Snapshot.of(self._values(), None)
        self._is_loaded = False

    def load(self, **items: Any) -> None:
        """Adds the items, and restores all from the last checkpoint, if any. All ranks call it."""
        from torch.distributed.checkpoint import state_dict, state_dict_loader  # Slow to import.

        vars(self).update(items)
        self._commits, name = self._agree_on(self._latest())
        if name:
            checkpoint = self._checkpoint()
            self._drop_unsaved_state(checkpoint, self._folder / name)
            state_dict_loader.load(checkpoint, checkpoint_id=self._folder / name)
            values = torch.load(io.BytesIO(checkpoint.pop("_values")), weights_only=True)
            for name, value in values.items():
                self._restore(name, value)
            for name, value in checkpoint.items():
                if isinstance(item := getattr(self, name), torch.nn.Module):
                    state_dict.set_model_state_dict(item, value)
                else:
                    state_dict.set_optimizer_state_dict(
                        self._model_of(item),
                        item,
                        value,
                        options=state_dict.StateDictOptions(strict=False),
                    )
        self._is_loaded = True

    def commit(self) -> None:
        """Writes a checkpoint, removes the older ones and admits newcomers. All ranks call it."""
        from torch.distributed.checkpoint import state_dict_saver

        if not self._is_loaded:
            raise ValueError("call state.load() before the first commit")
        # A new name each time, since a frozen rank may wake up and finish an earlier attempt.
        number = self._commits + 1
        _, name = self._agree_on((number, f"commit-{number}-{secrets.token_hex(4)}"))
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self._fence()
        state_dict_saver.save(self._checkpoint(), checkpoint_id=self._folder / name)
        self._commits = number
        if dist.get_rank() == 0:
            for older, other in self._checkpoints():
                if older < number:
                    shutil.rmtree(self._folder / other, ignore_errors=True)
        self._admit()

    def _checkpoint(self) -> dict[str, Any]:
        from torch.distributed.checkpoint import state_dict

        checkpoint: dict[str, Any] = {}
        values = {}
        for name, item in self._items().items():
            if isinstance(item, torch.nn.Module):
                checkpoint[name] = state_dict.get_model_state_dict(item)
            elif isinstance(item, torch.optim.Optimizer):
                checkpoint[name] = state_dict.get_optimizer_state_dict(self._model_of(item), item)
            else:
                values[name] = item.state_dict() if is_stateful(item) else item
        # In one piece, or a list could be loaded only into one of the same length.
        torch.save(Snapshot.of(values, None).values, file := io.BytesIO())
        return checkpoint | {"_values": file.getvalue()}

    def _drop_unsaved_state(self, checkpoint: dict[str, Any], folder: Path) -> None:
        """An optimizer saves nothing for a parameter that has never had a gradient."""
        from torch.distributed.checkpoint.filesystem import FileSystemReader

        saved = {
            key.rpartition(".")[0]
            for key in FileSystemReader(folder).read_metadata().state_dict_metadata
        }
        for name, value in checkpoint.items():
            if isinstance(getattr(self, name, None), torch.optim.Optimizer):
                prefixes = {one for one in saved if one.startswith(f"{name}.state.")}
                value["state"] = {
                    parameter: state
                    for parameter, state in value["state"].items()
                    if any(f"{one}.".startswith(f"{name}.state.{parameter}.") for one in prefixes)
                }

    def _model_of(self, optimizer: torch.optim.Optimizer) -> torch.nn.Module:
        first = optimizer.param_groups[0]["params"][0]
        for item in self._items().values():
            if isinstance(item, torch.nn.Module) and any(one is first for one in item.parameters()):
                return item
        raise ValueError("the state has an optimizer, but not its model")

    def _checkpoints(self) -> list[tuple[int, str]]:
        matches = (_NAME.fullmatch(path.name) for path in self._folder.glob("commit-*"))
        return [(int(match[1]), match[0]) for match in matches if match]

    def _latest(self) -> tuple[int, str]:
        """torch writes the metadata last."""
        whole = [
            one for one in self._checkpoints() if (self._folder / one[1] / ".metadata").exists()
        ]
        return max(whole, default=(0, ""))

    def _agree_on(self, checkpoint: tuple[int, str]) -> tuple[int, str]:
        number, name = Snapshot.broadcast(Snapshot({"own": checkpoint}), 0).values["own"]
        return number, name

    def _begin(self, is_newcomer: bool) -> None:
        pass

    def _missing_ranks(self, full_size: int) -> int:
        return max(full_size - dist.get_world_size(), 0)

    def _roll_back(self, commits: list[int]) -> None:
        self._is_loaded = False
        for name in self._items().keys() - self._initial.values.keys():
            delattr(self, name)
        for name, value in self._initial.values.items():
            self._restore(name, value)
