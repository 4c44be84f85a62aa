"""Parsers of multi-line messages: tracebacks and crash dumps. Each gets one process's lines."""

import re
from collections import deque

from .findings import OUR_ERRORS, Finding, Kind, blamed_ranks, classify, crashed_stack
from .limits import MAX_BLOCK_LINES

_MARGIN = " |+"  # Exception groups indent with these.
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(:|$)")
_LIKELY_EXCEPTION = re.compile(r"([\w.<>]*(Error|Exception|Interrupt|Group)|[\w.]+\.[A-Z]\w+)(:|$)")
_THREAD = ("Current thread ", "Thread 0x", "Stack (most recent")


def _dedent(line: str, first_line: str) -> str:
    """Removes the indentation of a block's first line."""
    width = len(first_line) - len(first_line.lstrip(_MARGIN))
    return (line if line[:width].strip(_MARGIN) else line[width:]).rstrip()


class Traceback:
    """A Python traceback and its message, or only the message."""

    def __init__(self, first_line: str, uncaught: bool, message: str = "") -> None:
        self.done = False
        self._first_line = first_line
        self._uncaught = uncaught
        self._stack: deque[str] = deque(maxlen=MAX_BLOCK_LINES)
        self._message = [message] if message else []

    def take(self, line: str) -> bool:
        """Returns whether the line belongs to this block."""
        line = _dedent(line, self._first_line)
        if self._message:
            self.done = not line.startswith(" ") or len(self._message) == MAX_BLOCK_LINES
            if not self.done:
                self._message.append(line)
            return not self.done
        if line.startswith(" "):
            self._stack.append(line)
            return True
        # Without torch's rank prefix, the line could be another process's "Epoch: 3".
        if (_EXCEPTION if self._uncaught else _LIKELY_EXCEPTION).match(line):
            self._message.append(line)
            # Only our own messages are known to continue in indented lines.
            self.done = classify(line, Kind.EXCEPTION) not in OUR_ERRORS.values()
        return bool(self._message)

    def finding(self) -> Finding:
        message = "\n".join(self._message) or "an exception whose traceback is cut off"
        kind = classify(message, Kind.EXCEPTION if self._uncaught else Kind.PRINTED)
        return Finding(kind, message, blames=blamed_ranks(kind, message), stack=list(self._stack))


class CrashDump:
    """The output of our signal handler or of faulthandler."""

    def __init__(self, first_line: str, crash: Finding) -> None:
        self.done = False
        self._first_line = first_line
        self._crash = crash
        self._thread: list[str] = []  # The crashed thread; until it appears, the latest one.
        self._thread_is_whole = False
        self._calls: deque[str] | None = None

    def take(self, line: str) -> bool:
        """Returns whether the line belongs to this block."""
        line = _dedent(line, self._first_line)
        if self._calls is not None:
            self.done = not line.startswith(" ")
            if not self.done:
                self._calls.append(line.strip())
            return not self.done
        if line.startswith("Last calls:"):
            self._calls = deque(maxlen=MAX_BLOCK_LINES)
        elif line.startswith(_THREAD):
            if self._thread and self._thread[0].startswith("Current"):
                self._thread_is_whole = True
            else:
                self._thread = [line]
        elif line.startswith("  File "):
            if not self._thread_is_whole and len(self._thread) < MAX_BLOCK_LINES:
                self._thread.append(line)
        else:
            self.done = line.startswith("Extension modules:")
            return False
        return True

    def finding(self) -> Finding:
        self._crash.stack, self._crash.calls = crashed_stack(self._thread), list(self._calls or ())
        return self._crash
