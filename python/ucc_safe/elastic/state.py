"""`State`: what a training loop keeps across a loss, if every rank has all of it."""

import copy
import io
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store

from ucc_safe import _backend, growth, status
from ucc_safe.errors import Error, PeerError

from .snapshot import Snapshot

REMOTE_ERROR = 3  # c10d's ErrorType, which a CPU build of torch does not bind.


class Grown(BaseException):
    """Leaves the training function, whose groups are gone. `except Exception` lets it pass."""


class State:
    """Holds its keyword arguments, and whatever is assigned to it later, as attributes.

    Objects with `state_dict` and `load_state_dict`, and tensors, are restored in place. Other
    values must be such as `torch.load(weights_only=True)` accepts, and are replaced by copies.
    """

    def __init__(self, **items: Any) -> None:
        for name, item in items.items():
            if name.startswith("_") or hasattr(type(self), name):
                raise ValueError(f"{name!r} cannot be the name of an item of the state")
            setattr(self, name, item)
        self._snapshot: Snapshot | None = None
        self._spare: Snapshot | None = None
        self._types = {name: type(item) for name, item in items.items()}  # As last checked.
        # Of the snapshot. It is 0 until the ranks have agreed on one, and -1 without any.
        self._commits = -1
        self._store: Store | None = None  # Set while run() is calling the function.

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, item: Any) -> None: ...

    def commit(self) -> None:
        """Makes the present state the one to return to, and admits newcomers. All ranks call it."""
        self._check_new_items()
        self._spare = Snapshot.of(self._values(), self._spare)
        self._fence()
        number = max(self._commits, 0) + 1
        # In one statement, since a GPU's failure is raised between any two.
        self._snapshot, self._spare, self._commits = self._spare, self._snapshot, number
        self._admit()

    def _check_new_items(self) -> None:
        """Raises now for what would otherwise fail only when a newcomer needs it."""
        for name, item in self._items().items():
            if self._types.get(name) is type(item):
                continue
            if is_stateful(item):
                raise ValueError(
                    f"state.{name} has a state_dict, so a newcomer must have it too: give it to "
                    "State() before the training function"
                )
            torch.save(item, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), map_location="cpu", weights_only=True)
            self._types[name] = type(item)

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
            raise Grown

    def _begin(self, is_newcomer: bool) -> None:
        self._snapshot = None if is_newcomer else Snapshot.of(self._values(), self._snapshot)
        self._commits = -1 if is_newcomer else 0
        self._types = {name: type(item) for name, item in self._items().items()}

    def _missing_ranks(self, full_size: int) -> int:
        """How many newcomers the job must wait for."""
        return 0

    def _roll_back(self, commits: list[int]) -> None:
        """Brings all ranks to the latest of their commits."""
        latest = max(commits)
        if latest < 0:
            raise Error("cannot go on: every rank that had the state is lost")
        if latest == 0 or min(commits) < latest:
            self._spare = None
            self._snapshot = Snapshot.broadcast(self._snapshot, commits.index(latest))
            self._commits = max(latest, 1)
        assert self._snapshot
        for name in self._items().keys() - self._snapshot.values.keys():
            delattr(self, name)
        for name, value in self._snapshot.values.items():
            self._restore(name, value)

    def _restore(self, name: str, value: Any) -> None:
        item: Any = getattr(self, name, None)
        if isinstance(item, torch.nn.Module):
            value = copy.copy(value)  # With its _metadata.
            for key in value:
                if key.endswith("_extra_state"):  # A module may keep that as it gets it.
                    value[key] = copy.deepcopy(value[key])
            item.load_state_dict(value)
        elif is_stateful(item):
            item.load_state_dict(copy.deepcopy(value))  # An optimizer keeps the tensors it gets.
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
