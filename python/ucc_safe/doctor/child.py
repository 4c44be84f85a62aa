"""Runs code that may crash or hang in a forked process, with a deadline."""

import contextlib
import ctypes
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

_QUOTED_CHARACTERS = 300
_LATE = "it did not end in time"
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1


class Deadline:
    def __init__(self, seconds: float) -> None:
        self._at = time.monotonic() + seconds

    def left(self) -> float:
        """Never returns 0, which sockets and stores take as a special value."""
        return max(self._at - time.monotonic(), 0.001)

    def passed(self) -> bool:
        return time.monotonic() >= self._at

    def share(self, fraction: float, most: float = float("inf")) -> "Deadline":
        """Returns an earlier deadline, for a step that must leave time for later ones."""
        return Deadline(min(self.left() * fraction, most))


@dataclass
class Result:
    value: Any = None
    error: str | None = None
    timed_out: bool = False


@contextlib.contextmanager
def start(function: Callable[[], object], deadline: Deadline) -> Iterator[Callable[[], Result]]:
    """Calls `function` in a child, and yields a function that waits for the result.

    If `function` is a generator, the value is the last one it yielded, even if it then crashed.
    This forks, so the caller must have no other threads.
    """

    def main() -> None:
        # Die with the parent, even if that is killed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        for stream in (1, 2):  # UCX logs to stdout, where the report goes.
            os.dup2(output.fileno(), stream)
        value = None
        try:
            returned = function()
            for value in returned if isinstance(returned, Generator) else [returned]:
                writer.send(Result(value, _LATE, timed_out=True))  # In case the next hangs.
            writer.send(Result(value))
        except Exception as error:
            writer.send(Result(value, describe(error)))
        os._exit(0)  # Exit hooks would wait for peers that may be gone.

    def wait() -> Result:
        result = Result(None, _LATE, timed_out=True)
        try:
            while result.timed_out and reader.poll(deadline.left()):
                result = reader.recv()
        except (EOFError, OSError):
            child.join(deadline.left())
        if not result.timed_out or (status := child.exitcode) is None:
            return result
        how = signal.strsignal(-status) if status < 0 else f"status {status}"
        output.seek(0)
        tail = " ".join(output.read().decode(errors="replace")[-_QUOTED_CHARACTERS:].split())
        return Result(result.value, f"the process ended ({how}) {tail}".strip())

    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.get_context("fork").Process(target=main)
    with reader, memory_file() as output:
        with writer:
            child.start()
        try:
            yield wait
        finally:
            child.kill()
            child.join()


def memory_file() -> BinaryIO:
    """Returns a temporary file that needs no writable folder and cannot be left behind."""
    libc = ctypes.CDLL(None, use_errno=True)  # conda-forge's Python lacks os.memfd_create.
    if (descriptor := libc.memfd_create(b"ucc-safe doctor", _MFD_CLOEXEC)) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(descriptor, "r+b")


def describe(error: Exception) -> str:
    message = str(error).partition("\nException raised from")[0]  # The rest is torch's C++ stack.
    return f"{type(error).__name__}: {message}"
