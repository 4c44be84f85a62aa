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

from . import snapshot
from .state import State, is_stateful

_NAME = re.compile(r"commit-(\d+)-[0-9a-f]{8}")


class ShardedState(State):
    """For FSDP2 and tensor parallelism. A commit is a checkpoint in the shared `folder`.

    A sharded model is tied to its groups, so the training function makes it anew and calls `load`.
    """

    _needs_all_ranks = True

    def __init__(self, folder: str | os.PathLike[str], /, **items: Any) -> None:
        super().__init__(**items)
        self._folder = Path(folder)
        self._snapshot = snapshot.take(self._values())  # Stays as it is, unlike State's.
        self._is_loaded = False

    def load(self, **items: Any) -> None:
        """Adds the items, and restores all from the last checkpoint, if any. All ranks call it."""
        vars(self).update(items)
        self._commits, latest = _from_rank_0(self._latest())
        if latest:
            self._load_checkpoint(self._folder / latest)
        self._is_loaded = True

    def commit(self) -> None:
        """Writes a checkpoint, removes the older ones and admits newcomers. All ranks call it."""
        from torch.distributed.checkpoint import state_dict_saver  # Slow to import.

        if not self._is_loaded:
            raise ValueError("call state.load() before the first commit")
        # A new name each time, since a frozen rank may wake up and finish an earlier attempt.
        number = self._commits + 1
        name = _from_rank_0(f"commit-{number}-{secrets.token_hex(4)}")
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
        # As one blob, since torch loads a list only into one of the same length.
        torch.save(snapshot.take(values), file := io.BytesIO())
        return checkpoint | {"_values": file.getvalue()}

    def _load_checkpoint(self, folder: Path) -> None:
        from torch.distributed.checkpoint import state_dict, state_dict_loader

        checkpoint = self._checkpoint()
        self._drop_unsaved_state(checkpoint, folder)
        state_dict_loader.load(checkpoint, checkpoint_id=folder)
        values = torch.load(io.BytesIO(checkpoint.pop("_values")), weights_only=True)
        for name, value in values.items():
            self._restore(name, value)
        options = state_dict.StateDictOptions(strict=False)
        for name, value in checkpoint.items():
            if isinstance(item := getattr(self, name), torch.nn.Module):
                state_dict.set_model_state_dict(item, value)
            else:
                model = self._model_of(item)
                state_dict.set_optimizer_state_dict(model, item, value, options=options)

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
        """Returns the newest complete checkpoint. torch writes the metadata last."""
        complete = [
            one for one in self._checkpoints() if (self._folder / one[1] / ".metadata").exists()
        ]
        return max(complete, default=(0, ""))

    def _begin(self, is_newcomer: bool) -> None:
        pass

    def _roll_back(self, commits: list[int]) -> None:
        self._is_loaded = False
        self._restore_snapshot()


def _from_rank_0(value: Any) -> Any:
    return snapshot.broadcast({"value": value}, 0)["value"]
