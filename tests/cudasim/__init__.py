"""Steers and observes the simulated GPUs of this process. It works only under `run`."""

import ctypes
import json
import math
from ctypes import c_bool, c_char_p, c_double, c_void_p
from typing import Any

import torch

Entry = dict[str, Any]

_library = ctypes.CDLL(None)
# Whether this process runs under `run`. Importing works either way, so that tests can skip.
LOADED = hasattr(_library, "cudasim_journal")


def _call(name: str, *arguments: Any, returns: Any = None) -> Any:
    if not LOADED:
        raise RuntimeError("cudasim is not loaded: start the command with tests/cudasim/run")
    function = _library[f"cudasim_{name}"]
    function.restype = returns
    return function(*arguments)


class Hold:
    """A long kernel on a stream, by default the current one.

    It ends on `release()`, at the end of a `with` block, or `seconds` after it was enqueued.
    """

    def __init__(self, stream: torch.cuda.Stream | None = None, seconds: float = math.inf) -> None:
        stream = torch.cuda.current_stream() if stream is None else stream
        where = stream.device.index, c_void_p(stream.cuda_stream)
        self._handle = c_void_p(_call("hold", *where, c_double(seconds), returns=c_void_p))

    def release(self) -> None:
        _call("release", self._handle)

    def __enter__(self) -> "Hold":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


def delay_next_communicator(seconds: float) -> None:
    """Makes this process late by so long in the next NCCL communicator that it starts."""
    _call("delay_next_communicator", c_double(seconds))


def fail_next_communicator() -> None:
    """Makes this process's next start of a communicator fail at once. Its peers keep waiting."""
    _call("fail_next_communicator")


def corrupt_next_reduction() -> None:
    """Gives this process a wrong result in the next reduction that it launches."""
    _call("corrupt_next_reduction")


def set_nccl_error() -> None:
    """Makes the communicators that this process has now report ncclRemoteError."""
    _call("set_nccl_error")


def is_poisoned(device: int) -> bool:
    """Whether an assert has failed on the device. Asking makes no CUDA call."""
    return _call("is_poisoned", device, returns=c_bool)


def _journal() -> list[Entry]:
    return json.loads(_call("journal", returns=c_char_p))


class Journal:
    """What the process has asked of its GPUs since this object was made, in order."""

    def __init__(self) -> None:
        self._start = len(_journal())

    def entries(self, kind: str) -> list[Entry]:
        """Each has the `thread` and `tid` of its caller; README.md lists the other keys."""
        return [entry for entry in _journal()[self._start :] if entry["kind"] == kind]

    def nccl_launches(self) -> list[Entry]:
        return self.entries("nccl")

    def bytes_to_host(self) -> int:
        copies = self.entries("copy")
        return sum(c["bytes"] for c in copies if (c["from"], c["to"]) == ("device", "host"))

    def skipped_kernels(self) -> list[str]:
        return [kernel["name"] for kernel in self.entries("kernel") if not kernel["emulated"]]


def contexts() -> dict[int, Entry]:
    """The devices that have a context, each with the `call` and `thread` that opened it."""
    return {entry["device"]: entry for entry in _journal() if entry["kind"] == "context"}
