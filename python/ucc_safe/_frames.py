"""Describes this process's stacks and exceptions, for the other ranks."""

import os
import site
import sys
import threading
import traceback
from types import FrameType
from typing import Any

from ucc_safe.errors import Error

_MAX_SUMMARY_LENGTH = 4000
_TORCH, _OURS = (sys.modules[name].__path__[0] + os.sep for name in ("torch", "ucc_safe"))
_CONTROL_CHARACTERS = {
    code: f"\\x{code:02x}" for code in (*range(0x20), *range(0x7F, 0xA0)) if chr(code) not in "\n\t"
}

# Library code, by path. Messages show the frame with the lowest number; user code has 0. The first
# match counts.
LIBRARY_PATHS = [
    (f"{_TORCH}distributed/distributed_c10d.py", 3),
    (f"{_TORCH}distributed/c10d_logger.py", 3),
    (_TORCH, 2),
    (_OURS, 2),
    *((folder + os.sep, 1) for folder in (*site.getsitepackages(), site.getusersitepackages())),
    (os.path.dirname(threading.__file__) + os.sep, 2),
    ("<frozen ", 2),
]


def thread_name() -> str:
    # current_thread() would register a thread that Python did not start.
    names = {thread.ident: f"thread {thread.name}" for thread in threading.enumerate()}
    return printable(names.get(threading.get_ident(), "a native thread, as in a future's callback"))


def failure_in(error: BaseException | None) -> BaseException | None:
    """Returns what went wrong: nothing for sys.exit(0), and else what led to an exit, if known."""
    if isinstance(error, SystemExit):
        return (failure_in(error.__context__) or error) if error.code else None
    return error


def remark_on(raised: BaseException | None) -> str:
    """Continues a sentence such as "rank 2 aborted the group"."""
    error = failure_in(raised)
    return f" while handling\n  {summary(error)}" if error else ""


def summary(error: BaseException) -> str:
    """Returns "RuntimeError: bad dtype (model.py:88 in forward)", naming the user's own code."""
    text = "".join(traceback.format_exception_only(error)).strip()[:_MAX_SUMMARY_LENGTH]
    frames = list(traceback.walk_tb(error.__traceback__))
    if frames and not isinstance(error, Error):
        frame, line = min(reversed(frames), key=lambda entry: _distance_from_user(entry[0]))
        text += f" ({os.path.basename(frame.f_code.co_filename)}:{line} in {frame.f_code.co_name})"
    return printable(text)


def all_stacks() -> str:
    """Like faulthandler's dump, with the main thread last, but not cut off at 100 threads."""
    frames, handled = sys._current_frames(), sys._current_exceptions()
    del frames[threading.get_ident()]
    lines = []
    for thread in sorted(frames, key=lambda thread: thread == threading.main_thread().ident):
        lines.append("Thread")
        entry: Any = handled.get(thread)
        error = entry[1] if isinstance(entry, tuple) else entry  # A tuple up to Python 3.11.
        if error is not None:
            lines.append(f"  (while handling {' '.join(summary(error).split())})")
        for frame, line in traceback.walk_stack(frames[thread]):
            code = frame.f_code
            lines.append(f'  File "{code.co_filename}", line {line} in {code.co_name}')
    return printable("\n".join(lines))


def printable(text: str) -> str:
    return text.translate(_CONTROL_CHARACTERS).encode(errors="backslashreplace").decode()


def _distance_from_user(frame: FrameType) -> int:
    file = frame.f_code.co_filename
    return next((distance for path, distance in LIBRARY_PATHS if file.startswith(path)), 0)
