"""`ShardedState`: state that is lost with its rank, and so is kept in distributed checkpoints."""

import contextlib
import io
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.profiler import record_function

from . import snapshot
from .state import State, describe_tensors, is_stateful

_NAME = re.compile(r"commit-(\d+)-[0-9a-f]{8}")


class ShardedState(State):
    """For FSDP2 and tensor parallelism. A commit is a checkpoint in the shared `folder`.

    A sharded model is tied to its groups, so the training function makes it anew and calls `load`.
    """

    _needs_all_ranks = True

    def __init__(self, folder: str | os.PathLike[str], /, **items: Any) -> None:
        super().__init__(**items)
        self._folder = Path(folder)
        # These stay as they are, unlike State's snapshot.
        self._given = dict(self._bindings)
        self._snapshot = snapshot.take(self._values()) | {"_tensors": describe_tensors(self._given)}
        self._is_loaded = False

    def load(self, **items: Any) -> None:
        """Adds the items, and restores all from the last checkpoint, if any. All ranks call it."""
        vars(self).update(items)
        # A tensor that has merely been assigned over an earlier one must not be written to.
        self._bindings = self._bind({}, 0) | {
            name: binding
            for name, binding in self._bindings.items()
            if name not in items and isinstance(binding.item, torch.Tensor)
        }
        with record_function("ucc_safe.internal.elastic.load"):
            self._commits, latest = _from_rank_0(self._latest())
        if latest:
            self._load_checkpoint(self._folder / latest)
        self._is_loaded = True

    def commit(self) -> None:
        """Writes a checkpoint, removes the older ones and admits newcomers. All ranks call it."""
        from torch.distributed.checkpoint import state_dict_saver  # Slow to import.

        if not self._is_loaded:
            raise ValueError("call state.load() before the first commit")
        if torch.accelerator.is_available():
            torch.accelerator.synchronize()
        self._fence()
        number = self._commits + 1
        bindings = self._bind(self._bindings, self._present_point(number))
        with _without_dummy_steps(self._optimizers()):
            checkpoint = self._sharded_values()
        values = {
            name: item.state_dict() if is_stateful(item) else item
            for name, item in self._items().items()
            if name not in checkpoint
        }
        # As one blob, since torch loads a list only into one of the same length.
        torch.save(self._take(values, bindings), file := io.BytesIO())
        checkpoint["_values"] = file.getvalue()
        with record_function("ucc_safe.internal.elastic.commit"):
            # A new name each time, since a frozen rank may wake up and finish an earlier attempt.
            name = _from_rank_0(f"commit-{number}-{secrets.token_hex(4)}")
            state_dict_saver.save(checkpoint, checkpoint_id=self._folder / name)
        self._commits, self._bindings = number, bindings
        if dist.get_rank() == 0:
            for older, other in self._checkpoints():
                if older < number:
                    shutil.rmtree(self._folder / other, ignore_errors=True)
        self._admit()

    def _sharded_values(self) -> dict[str, Any]:
        """Those that torch saves shard by shard. It loads only what load() has been given."""
        from torch.distributed.checkpoint import state_dict
        from torch.distributed.tensor import DTensor

        values: dict[str, Any] = {}
        for name, item in self._items().items():
            if isinstance(item, torch.nn.Module):
                values[name] = state_dict.get_model_state_dict(item)
            elif isinstance(item, torch.optim.Optimizer):
                values[name] = state_dict.get_optimizer_state_dict(self._model_of(item), item)
            elif isinstance(item, DTensor) and isinstance(self._committed(name), DTensor):
                values[name] = item.detach().clone()  # _restore() decides where a loaded one goes.
        return values

    def _load_checkpoint(self, folder: Path) -> None:
        from torch.distributed.checkpoint import state_dict, state_dict_loader

        for optimizer in self._optimizers():
            optimizer.zero_grad()  # Or torch makes no dummy step, and has no state to load into.
        checkpoint: dict[str, Any] = self._sharded_values() | {"_values": b""}
        self._drop_unsaved_state(checkpoint, folder)
        with record_function("ucc_safe.internal.elastic.load"):
            state_dict_loader.load(checkpoint, checkpoint_id=folder)
        values = torch.load(io.BytesIO(checkpoint.pop("_values")), weights_only=True)
        if "_tensors" not in values:  # From an earlier version.
            values["_tensors"] = {
                name: row
                for name, row in describe_tensors(self._bindings).items()
                if isinstance(values.get(name), torch.Tensor)
            }
        self._restore(values | {k: v for k, v in checkpoint.items() if isinstance(v, torch.Tensor)})
        options = state_dict.StateDictOptions(strict=False)
        for name, value in checkpoint.items():
            if isinstance(item := getattr(self, name), torch.nn.Module):
                state_dict.set_model_state_dict(item, value)
            elif isinstance(item, torch.optim.Optimizer):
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

    def _optimizers(self) -> list[torch.optim.Optimizer]:
        return [item for item in self._items().values() if isinstance(item, torch.optim.Optimizer)]

    def _model_of(self, optimizer: torch.optim.Optimizer) -> torch.nn.Module:
        """Returns a module with all of the optimizer's parameters, by which torch names them."""
        wanted = {one for group in optimizer.param_groups for one in group["params"]}
        several = torch.nn.Module()
        for name, item in sorted(self._items().items()):
            if isinstance(item, torch.nn.Module) and not wanted.isdisjoint(item.parameters()):
                several.add_module(f"item_{name}", item)
            elif isinstance(item, torch.nn.Parameter) and item in wanted:
                several.register_parameter(f"item_{name}", item)
        for model in (*self._items().values(), several):
            if isinstance(model, torch.nn.Module) and wanted.issubset(model.parameters()):
                return model
        raise ValueError("the state has an optimizer, but not its model, or not all of it")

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

    def _roll_back(self, commits: list[int], points: list[int]) -> None:
        self._is_loaded, self._bindings = False, dict(self._given)
        self._restore_snapshot()


@contextlib.contextmanager
def _without_dummy_steps(optimizers: list[torch.optim.Optimizer]) -> Iterator[None]:
    """torch steps an optimizer whose state is empty, which would change the training."""
    unused = [optimizer for optimizer in optimizers if not optimizer.state]
    for optimizer in unused:
        first = next(one for group in optimizer.param_groups for one in group["params"])
        optimizer.state[first] = {}
    try:
        yield
    finally:
        for optimizer in unused:
            optimizer.state.clear()


def _from_rank_0(value: Any) -> Any:
    return snapshot.broadcast({"value": value}, 0)["value"]
