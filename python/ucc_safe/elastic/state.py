"""`State`: what a training loop keeps across a loss, if every rank has all of it."""

import copy
import io
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ucc_safe import _backend, growth, status
from ucc_safe.errors import Error, PeerError

from . import snapshot

REMOTE_ERROR = 3  # c10d's ErrorType, which a CPU build of torch does not bind.


class Restart(BaseException):
    """Leaves the training function, whose groups are gone. `except Exception` lets it pass."""


class State:
    """Holds its keyword arguments, and whatever is assigned to it later, as attributes.

    Objects with `state_dict` and `load_state_dict`, and tensors, are restored in place. Other
    values must be such as `torch.load(weights_only=True)` accepts, and are replaced by copies.
    """

    _needs_all_ranks = False  # Whether run() waits for the replacements after a loss.

    def __init__(self, **items: Any) -> None:
        for name, item in items.items():
            if name.startswith("_") or hasattr(type(self), name):
                raise ValueError(f"{name!r} cannot be the name of an item of the state")
            setattr(self, name, item)
        self._snapshot: snapshot.Values = {}
        self._spare: snapshot.Values = {}  # The previous snapshot, whose memory the next reuses.
        self._checked_types = {name: type(item) for name, item in items.items()}
        # The snapshot's number: -1 without a snapshot, and 0 until the ranks have agreed on one.
        self._commits = -1
        self._store: Store | None = None  # Set while run() is calling the function.

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, item: Any) -> None: ...

    def commit(self) -> None:
        """Makes the present state the one to return to, and admits newcomers. All ranks call it."""
        self._check_new_items()
        self._spare = snapshot.take(self._values(), self._spare)
        self._fence()
        number = max(self._commits, 0) + 1
        # One statement, since a GPU's failure can be raised asynchronously between two.
        self._snapshot, self._spare, self._commits = self._spare, self._snapshot, number
        self._admit()

    def _check_new_items(self) -> None:
        """Raises now for what would otherwise fail only when a newcomer needs it."""
        for name, item in self._items().items():
            if self._checked_types.get(name) is type(item):
                continue
            if is_stateful(item):
                raise ValueError(
                    f"state.{name} has a state_dict, so a newcomer must have it too: give it to "
                    "State() before the training function"
                )
            torch.save(item, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
            self._checked_types[name] = type(item)

    def _items(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if not name.startswith("_")}

    def _values(self) -> dict[str, Any]:
        items = self._items().items()
        return {name: item.state_dict() if is_stateful(item) else item for name, item in items}

    def _fence(self) -> None:
        """Raises if the copy may be garbage: a GPU runs on after a call has been aborted."""
        if not torch.accelerator.is_available():
            return  # On a CPU, a call that has returned is right.
        dist.all_reduce(torch.zeros(1, device="cpu"))
        if int(_backend.require(None).get_error()) == REMOTE_ERROR:
            raise PeerError(status()["error"])

    def _admit(self) -> None:
        if self._store is not None and growth.admit(self._store):
            raise Restart

    def _begin(self, is_newcomer: bool) -> None:
        """Takes the first snapshot. A newcomer has none, so that its own state is never used."""
        self._snapshot = {} if is_newcomer else snapshot.take(self._values(), self._snapshot)
        self._commits = -1 if is_newcomer else 0
        self._checked_types = {name: type(item) for name, item in self._items().items()}

    def _roll_back(self, commits: list[int]) -> None:
        """Brings all ranks to the latest of their commits."""
        latest = max(commits)
        if latest < 0:
            raise Error("cannot go on: every rank that had the state is lost")
        if latest == 0 or min(commits) < latest:
            self._spare = {}
            self._snapshot = snapshot.broadcast(self._snapshot, commits.index(latest))
            self._commits = max(latest, 1)
        self._restore_snapshot()

    def _restore_snapshot(self) -> None:
        for name in self._items().keys() - self._snapshot.keys():
            delattr(self, name)
        for name, value in self._snapshot.items():
            self._restore(name, value)

    def _restore(self, name: str, value: Any) -> None:
        item: Any = getattr(self, name, None)
        if isinstance(item, torch.nn.Module):
            value = copy.copy(value)  # With its _metadata.
            for key in value:
                if key.endswith("_extra_state"):  # A module may keep this without copying it.
                    value[key] = copy.deepcopy(value[key])
            item.load_state_dict(value)
        elif is_stateful(item):
            item.load_state_dict(copy.deepcopy(value))  # An optimizer does not copy its tensors.
        elif isinstance(item, torch.Tensor) and isinstance(value, torch.Tensor):
            if (item.shape, item.dtype, item.layout) == (value.shape, value.dtype, torch.strided):
                item.detach().copy_(value)  # So that its views are restored too.
            else:
                item.data = value.to(item.device, copy=True)
            item.grad = None
        else:
            setattr(self, name, copy.deepcopy(value))
        if isinstance(item, torch.nn.Module | torch.optim.Optimizer):
            item.zero_grad()  # A failed step leaves garbage there.
        if isinstance(item, torch.amp.GradScaler) and item.is_enabled():
            item._per_optimizer_states.clear()  # It remembers a failed step's unscale_().


def is_stateful(item: object) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
