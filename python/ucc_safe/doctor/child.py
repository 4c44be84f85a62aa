"""Runs what may crash or hang in a forked process, which ends by a deadline or with its parent."""

from __future__ import annotations

import ctypes
import json
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

_QUOTED_CHARACTERS = 300
_PR_SET_PDEATHSIG = 1
_MFD_CLOEXEC = 1


@dataclass(frozen=True)
class Deadline:
    at: float

    @classmethod
    def after(cls, seconds: float) -> Deadline:
        return cls(time.monotonic() + seconds)

    def left(self) -> float:
        """Is never 0, which timers and sockets read as no limit or no wait."""
        return max(self.at - time.monotonic(), 0.001)

    def passed(self) -> bool:
        return time.monotonic() >= self.at

    def share(self, fraction: float, most: float = float("inf")) -> Deadline:
        """Returns an earlier deadline, for a step that must leave time to those after it."""
        return Deadline.after(min(self.left() * fraction, most))


class Notebook:
    """A file in memory that outlives the child that writes it."""

    def __init__(self) -> None:
        # conda-forge's Python lacks os.memfd_create.
        libc = ctypes.CDLL(None, use_errno=True)
        self.descriptor: int = libc.memfd_create(b"ucc-safe doctor", _MFD_CLOEXEC)
        if self.descriptor < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def __enter__(self) -> Notebook:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        os.close(self.descriptor)

    def write(self, value: object) -> None:
        os.write(self.descriptor, json.dumps(value).encode() + b"\n")

    def text(self) -> str:
        size = os.fstat(self.descriptor).st_size
        return os.pread(self.descriptor, size, 0).decode(errors="replace")

    def last(self) -> Any:
        """Returns the last value that was written whole, or None."""
        lines = self.text().split("\n")[:-1]
        return json.loads(lines[-1]) if lines else None


@dataclass(frozen=True)
class Ending:
    value: Any = None
    trouble: str | None = None
    timed_out: bool = False


class Child:
    """Calls `function`, whose result must fit JSON. The caller must have no other thread."""

    def __init__(self, function: Callable[[], object], deadline: Deadline) -> None:
        self._result, self._output = Notebook(), Notebook()
        self._status: int | None = None
        sys.stdout.flush()
        sys.stderr.flush()
        self._pid = os.fork()
        if self._pid == 0:
            self._main(function, deadline)

    def __enter__(self) -> Child:
        return self

    def __exit__(self, *_: object) -> None:
        if self._status is None:
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)
        self._result.close()
        self._output.close()

    def _main(self, function: Callable[[], object], deadline: Deadline) -> NoReturn:
        try:
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_REAL, deadline.left())
            for stream in (1, 2):  # UCX logs to stdout, where the report goes.
                os.dup2(self._output.descriptor, stream)
            self._result.write({"value": function()})
        except Exception as error:
            self._result.write({"trouble": describe(error)})
        finally:
            os._exit(0)

    def wait(self) -> Ending:
        self._status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        if result := self._result.last():
            return Ending(**result)
        if self._status == -signal.SIGALRM:
            return Ending(trouble="it did not end in time", timed_out=True)
        how = signal.strsignal(-self._status) if self._status < 0 else f"status {self._status}"
        last_words = " ".join(self._output.text()[-_QUOTED_CHARACTERS:].split())
        return Ending(trouble=f"the process ended ({how}) {last_words}".strip())


def describe(error: Exception) -> str:
    message = str(error).partition("\nException raised from")[0]  # The rest is torch's C++ stack.
    return f"{type(error).__name__}: {message}"
