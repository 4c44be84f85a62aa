"""Parses one process's messages of several lines: tracebacks, crash dumps and our errors."""

import re

from .findings import COMM_ERRORS, OUR_ERRORS, Finding, Kind, Process
from .patterns import LIBRARY_FRAME, classify

MAX_LINES = 40  # The rest of a message is dropped.
_MAX_FRAMES = 200


class TracebackParser:
    def __init__(self, process: Process) -> None:
        self.finding: Finding | None = None  # The latest. A traceback has no message until it ends.
        self.earlier: Finding | None = None  # What is known of the next traceback, or its chain.
        self._process = process
        self._open_tracebacks = 0
        self._interleaved = False  # If so, the frames may be of several processes.
        self._thread = ""  # In a crash dump: the first word of the thread's title, or "done".
        self._margin = 0  # Lines that are indented further continue the finding.

    @property
    def in_traceback(self) -> bool:
        return self.finding is not None and not self.finding.message

    def start(self, finding: Finding, line: str) -> Finding:
        self.finding, self._thread, self._margin = finding, "", _indentation(line)
        return finding

    def _traceback(self, line: str) -> Finding:
        """Returns the unfinished traceback, or begins one."""
        if self.finding and self.in_traceback:
            return self.finding
        known = self.earlier or Finding(Kind.PRINTED, process=self._process)
        kind = known.kind if self._process.rank is None else Kind.EXCEPTION  # Tagged if uncaught.
        return self.start(Finding(kind, process=known.process), line)

    def on_header(self, line: str, quoted_rank: int | None) -> None:
        self._interleaved = self._open_tracebacks > 0 and self._process.rank is None
        self._open_tracebacks += 1
        finding = self._traceback(line)
        if quoted_rank is not None:
            finding.process, finding.kind = Process(quoted_rank), Kind.EXCEPTION

    def on_frame(self, frame: str, line: str) -> None:
        if self.finding and self._thread and ", in " not in frame:
            if self._thread != "done" and len(self.finding.stack) < _MAX_FRAMES:
                self.finding.stack.insert(0, frame)
            return
        finding = self._traceback(line)
        # A handler's traceback starts at its `try`, and an uncaught one at the program's start.
        script = frame.endswith("<module>") and not LIBRARY_FRAME.match(frame)
        if not finding.stack and (script or frame.endswith("_run_module_as_main")):
            finding.kind = Kind.EXCEPTION
        finding.stack, self._margin = [*finding.stack[-_MAX_FRAMES:], frame], _indentation(line)

    def on_thread(self, title: str) -> None:
        """Keeps the crashed thread, or else the last one, which is the main thread."""
        if self._thread in ("Current", "done"):
            self._thread = "done"
        elif self.finding and self.finding.kind in (Kind.CRASH, Kind.SIGNAL):
            self._thread, self.finding.stack = title.split()[0], []

    def extend(self, line: str) -> bool:
        """Adds the line to the latest finding if it continues it, and returns whether it did."""
        if (finding := self.finding) is None:
            return False
        indented = _indentation(line) > self._margin
        if finding.message == "Last error:" or (finding.message and line.startswith(": ")):
            finding.message = (finding.message + line)[:2000]
            if finding.kind in (Kind.PRINTED, Kind.EXCEPTION):  # Python writes the type apart.
                classify(finding)
        elif indented and finding.kind in OUR_ERRORS and finding.message:
            if finding.message.count("\n") < MAX_LINES:
                finding.message += "\n" + line[self._margin :][:2000]
        elif indented and self._thread and 'of group "' in line:
            finding.calls = [*finding.calls[-MAX_LINES:], line.strip()]
        elif indented and self.in_traceback and finding.stack and not re.search('File "', line):
            finding.stack[-1] += "" if "\n" in finding.stack[-1] else f"\n  {line.strip()[:200]}"
        else:
            return False
        return True

    def on_message(self, message: str, line: str) -> Finding:
        """Ends a traceback, and returns the finding of its chain."""
        finding = self.start(self._traceback(line), line)
        finding.message, finding.stack = message, [] if self._interleaved else finding.stack
        earlier, self.earlier = self.earlier, None
        self._open_tracebacks = max(self._open_tracebacks - 1, 0)
        self._interleaved &= self._open_tracebacks > 0
        if finding.kind not in (Kind.HANDLED, Kind.UNCLEAR):
            classify(finding)
        if finding.kind is Kind.EXITED and self._process.rank is not None:
            finding.kind = Kind.EXCEPTION  # Not a launcher's error: a rank's subprocess failed.
        if not earlier or not earlier.message:
            return finding
        # The last exception of a chain counts, unless it only wraps or follows a peer's fault.
        if finding.kind is not Kind.EXITED and earlier.kind not in (*COMM_ERRORS, *OUR_ERRORS):
            finding.while_handling = earlier.while_handling or earlier.message
            vars(earlier).update(vars(finding))
        return self.start(earlier, line)


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip())
