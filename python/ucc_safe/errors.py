"""The errors of ucc_safe."""

from collections.abc import Iterable

import torch.distributed as dist


class Error(dist.DistBackendError):
    """A group has failed. `ranks` holds the global ranks at fault."""

    def __init__(self, message: str = "", ranks: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.ranks = list(ranks)


class BootstrapError(Error):
    """A group could not be created."""


class PeerError(Error):
    """A rank that the call needs has died, frozen, been cut off or left."""


class MismatchError(Error):
    """Ranks disagree on a call. None of its data has been written."""


class CollectiveTimeoutError(Error):
    """A call, or a wait for it, reached its timeout."""


class AbortedError(Error):
    """A rank aborted or destroyed the group."""


_BY_NAME = {kind.__name__: kind for kind in Error.__subclasses__()} | {"Error": Error}
for _kind in _BY_NAME.values():
    _kind.__module__ = "ucc_safe"  # So that tracebacks show the public name.


def from_native(name: str, message: bytes, ranks: list[int]) -> Error:
    return _BY_NAME[name](message.decode(errors="replace"), ranks)


def class_for(error: Error) -> type[Error]:
    """Wraps `error` in a class for PyThreadState_SetAsyncExc, which cannot raise an instance."""
    kind = type(error)

    def initialize(self: Error, *_: object) -> None:
        kind.__init__(self, str(error), error.ranks)

    return type(kind.__name__, (kind,), {"__init__": initialize, "__module__": kind.__module__})
