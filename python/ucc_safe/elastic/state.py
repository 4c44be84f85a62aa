"""`State`: what a training loop keeps across a loss, if every rank has all of it."""

import copy
import zlib
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Store
from torch.autograd.profiler import record_function

from ucc_safe import _backend, growth, status
from ucc_safe.errors import Error, PeerError

from . import snapshot

REMOTE_ERROR = 3  # c10d's ErrorType, which a CPU build of torch does not bind.


class Restart(BaseException):
    """Leaves the training function, whose groups are gone. `except Exception` lets it pass."""


class _Binding(NamedTuple):
    """The tensor or stateful object that a name held at the last commit."""

    item: Any
    since: int = 0  # The point of the first commit with it under that name; 0 if it was given.


class State:
    """Holds its keyword arguments, and whatever is assigned to it later, as attributes.

    A rollback gives each name the tensor, or the object with `state_dict` and `load_state_dict`,
    that it had at the commit, and restores that in place. Other values must be such as
    `torch.load(weights_only=True)` accepts, and are replaced by copies.
    """

    _needs_all_ranks = False  # Whether run() waits for the replacements after a loss.

    def __init__(self, **items: Any) -> None:
        for name, item in items.items():
            if name.startswith("_") or hasattr(type(self), name):
                raise ValueError(f"{name!r} cannot be the name of an item of the state")
            setattr(self, name, item)
        self._snapshot: snapshot.Values = {}
        self._spare: snapshot.Values = {}  # The previous snapshot, whose memory the next reuses.
        self._bindings = self._bind({}, 0)
        self._accepted_types: set[object] = set()
        # The snapshot's number: -1 without a snapshot, and 0 until the ranks have agreed on one.
        self._commits = -1
        self._store: Store | None = None  # Set while run() is calling the function.

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, item: Any) -> None: ...

    def commit(self) -> None:
        """Makes the present state the one to return to, and admits newcomers. All ranks call it."""
        for name, item in self._items().items():
            if is_stateful(item) and type(item) is not type(self._committed(name)):
                raise ValueError(
                    f"state.{name} has a state_dict, so a newcomer must have it too: give it to "
                    "State() before the training function"
                )
        number = max(self._commits, 0) + 1
        point = self._present_point(number)
        bindings = self._bind(self._bindings, point)
        self._spare = self._take(self._values(), bindings, self._spare) | {"_point": point}
        self._fence()
        # One statement, since a GPU's failure can be raised asynchronously between two.
        self._snapshot, self._spare, self._bindings, self._commits = (
            self._spare,
            self._snapshot,
            bindings,
            number,
        )
        self._admit()

    def _present_point(self, number: int) -> int:
        """A positive digest of how far this rank has come, alike on ranks that are in step."""
        backend = _backend.find(None)
        counters = sorted(pair for pair in self._items().items() if type(pair[1]) is int)
        return 1 + zlib.crc32(repr((number, backend and backend.calls_made, counters)).encode())

    def _point(self) -> int:
        """That of the last commit."""
        return int(self._snapshot.get("_point", 0))

    def _bind(self, earlier: dict[str, _Binding], point: int) -> dict[str, _Binding]:
        bindings = {}
        for name, item in self._items().items():
            if name in earlier and earlier[name].item is item:
                bindings[name] = earlier[name]
            elif isinstance(item, torch.Tensor) or is_stateful(item):
                bindings[name] = _Binding(item, point)
        return bindings

    def _committed(self, name: str) -> Any:
        return self._bindings[name].item if name in self._bindings else None

    def _take(
        self,
        values: snapshot.Values,
        bindings: dict[str, _Binding],
        spare: snapshot.Values | None = None,
    ) -> snapshot.Values:
        """Returns a snapshot. Raises now for what would otherwise fail only when that is needed."""
        taken = snapshot.take(values, spare)
        snapshot.check(taken, self._accepted_types)
        return taken | {"_tensors": describe_tensors(bindings)}

    def _items(self) -> dict[str, Any]:
        return {name: item for name, item in vars(self).items() if not name.startswith("_")}

    def _values(self) -> dict[str, Any]:
        items = self._items().items()
        return {name: item.state_dict() if is_stateful(item) else item for name, item in items}

    def _fence(self) -> None:
        """Raises if the copy may be garbage: a GPU runs on after a call has been aborted."""
        if not torch.accelerator.is_available():
            return  # On a CPU, a call that has returned is right.
        with record_function("ucc_safe.internal.elastic.commit"):
            dist.all_reduce(torch.zeros(1, device="cpu"))
        if int(_backend.require(None).get_error()) == REMOTE_ERROR:
            raise PeerError(status()["error"])

    def _admit(self) -> None:
        if self._store is not None and growth.admit(self._store):
            raise Restart

    def _begin(self, is_newcomer: bool) -> None:
        """Takes the first snapshot. A newcomer has none, so that its own state is never used."""
        self._bindings = self._bind({}, 0)
        self._snapshot = (
            {} if is_newcomer else self._take(self._values(), self._bindings, self._snapshot)
        )
        self._commits = -1 if is_newcomer else 0

    def _roll_back(self, commits: list[int], points: list[int]) -> None:
        """Brings all ranks to the last commit of the first rank that has made the most."""
        latest = max(commits)
        if latest < 0:
            raise Error("cannot go on: every rank that had the state is lost")
        if latest == 0 or min(commits) < latest or len(set(points)) > 1:
            self._spare = {}
            with record_function("ucc_safe.internal.elastic.restore"):
                self._snapshot = snapshot.broadcast(self._snapshot, commits.index(latest))
            self._commits = max(latest, 1)
        self._restore_snapshot()

    def _restore_snapshot(self) -> None:
        for name in self._items().keys() - self._snapshot.keys():
            delattr(self, name)
        self._restore(self._snapshot)
        self._bindings = self._bind(self._bindings, 0)  # Forgets the names that are gone.

    def _restore(self, values: snapshot.Values) -> None:
        tensors = self._restore_tensors(values)
        # One memo for all, so that items which shared an object share its copy.
        memo = {id(values[name]): tensor for name, tensor in tensors.items() if tensor.is_cpu}
        for name, value in values.items():
            if name.startswith("_"):
                continue
            if name in tensors:
                item = tensors[name]
            elif is_stateful(item := self._committed(name)):
                _load_state_dict(item, value)
            else:
                item = copy.deepcopy(value, memo)
            setattr(self, name, item)

    def _restore_tensors(self, values: snapshot.Values) -> dict[str, torch.Tensor]:
        """Writes only to a tensor that was committed: any other may be a part of something else.

        A commit from another rank or a checkpoint may have tensors that this rank never had.
        """
        described = {name: row for name, row in values["_tensors"].items() if name in values}
        restored: dict[int, torch.Tensor] = {}  # By the id of the saved tensor.
        for name, (since, _, _) in described.items():
            own = self._committed(name)
            if isinstance(own, torch.Tensor) and self._bindings[name].since == since:
                snapshot.put_back(own, values[name])
                restored[id(values[name])] = own
        for name, (since, device, requires_grad) in described.items():
            own, value = self._committed(name), values[name]
            if isinstance(own, torch.Tensor):
                if self._bindings[name].since == since:
                    continue
                device = own.device if own.device.type == device else device
            if id(value) not in restored:
                restored[id(value)] = value.to(device, copy=True).requires_grad_(requires_grad)
            self._bindings[name] = _Binding(restored[id(value)], since)
        return {name: self._committed(name) for name in described}


def describe_tensors(bindings: dict[str, _Binding]) -> dict[str, tuple[int, str, bool]]:
    return {
        name: (since, item.device.type, item.requires_grad)
        for name, (item, since) in bindings.items()
        if isinstance(item, torch.Tensor)
    }


def _load_state_dict(item: Any, value: Any) -> None:
    if isinstance(item, torch.nn.Module):
        value = copy.copy(value)  # With its _metadata.
        for key in value:
            if key.endswith("_extra_state"):  # A module may keep this without copying it.
                value[key] = copy.deepcopy(value[key])
        item.load_state_dict(value)
    else:
        item.load_state_dict(copy.deepcopy(value))  # An optimizer does not copy its tensors.
    if isinstance(item, torch.nn.Module | torch.optim.Optimizer):
        item.zero_grad()  # A failed step leaves garbage there.
    if isinstance(item, torch.amp.GradScaler) and item.is_enabled():
        item._per_optimizer_states.clear()  # It remembers a failed step's unscale_().


def is_stateful(item: object) -> bool:
    return hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
