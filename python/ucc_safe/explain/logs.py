"""Parses a job's interleaved log as a stream, and keeps only how each process failed."""

import re
from collections import deque
from io import BufferedReader

from . import launcher_messages
from .blocks import CrashDump, Traceback
from .findings import FROM_LAUNCHER, Evidence, Finding, Kind, classify, place_of
from .launcher_messages import LauncherMessages, describe_signal, signal_named
from .limits import check_process_count
from .lines import Origin, chunks, split_prefix

_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above", "The above exception was the", "Original Traceback")
_HARMLESS = ("Exception ignored", "--- Logging error ---")
_NATIVE = ("what():", "terminated with exception:", "Watchdog caught", "dump signal")
# Every block starts with one of these, so a chunk without any is skipped as a whole.
_MARKS = (
    *(_TRACEBACK, "ucc_safe", "Fatal Python error", *_CHAINED, *_HARMLESS, *_NATIVE),
    *launcher_messages.MARKS,
)
_ANY_MARK = re.compile("|".join(map(re.escape, _MARKS)))

_OUR_ERROR = re.compile(r"ucc_safe\.(?:\w+\.)?\w*Error: .*")
_OUR_WARNING = re.compile(r"\[ucc_safe rank \d+\] warning: .*")
_OUR_CRASH = re.compile(r"\[ucc_safe rank (\d{1,9})\] fatal: .*? died of (.*)")
_PYTHON_CRASH = re.compile(r"Fatal Python error: (.*)")
_NATIVE_ERROR = re.compile(r"(?:what\(\):|terminated with exception:) *(.+)")
_TORCHRUNS_OWN = re.compile(r"torch\.distributed\.elastic\.multiprocessing\.")


def read_log(log: BufferedReader) -> Evidence:
    reader = _Reader()
    for text in chunks(log):
        reader.take_chunk(text)
    return reader.finish()


class _Reader:
    def __init__(self) -> None:
        self._launcher = LauncherMessages()
        self._open: dict[Origin, Traceback | CrashDump] = {}
        self._active: set[Origin] = set()  # Their block grew in this chunk.
        self._harmless: set[Origin] = set()  # Their next traceback is not fatal.
        self._found: dict[tuple[Origin, Kind], Finding] = {}  # In order of appearance.
        self._latest: dict[Origin, Finding] = {}
        self._handled: dict[Origin, str] = {}  # The previous exception of a chain.
        self._ranks: dict[Origin, int] = {}  # Launcher labels seen with a rank prefix.
        self._warnings: deque[str] = deque(maxlen=3)
        self._repeats = False

    def take_chunk(self, text: str) -> None:
        marks = [re.escape(mark) for mark in _MARKS if mark in text]
        if marks or self._open or self._launcher.wants_next_line:
            has_mark = re.compile("|".join(marks) or "(?!)").search
            for line in text.split("\n"):
                if self._open or self._launcher.wants_next_line or has_mark(line):
                    self._take_line(line)
        for origin in [origin for origin in self._open if origin not in self._active]:
            self._close(origin)
        self._active.clear()
        # A process has up to two origins: with torch's rank prefix and without.
        check_process_count((max(len(self._open), len(self._latest), len(self._harmless)) + 1) // 2)

    def _take_line(self, line: str) -> None:
        origin, text = split_prefix(line)
        if block := self._open.get(origin):
            taken = block.take(text)
            if block.done:
                self._close(origin)
            if taken:
                self._active.add(origin)
                if "ChildFailedError" not in text:
                    return
        marked = _ANY_MARK.search(text)
        if marked:
            self._start(origin, text)
        if marked or self._launcher.wants_next_line:
            self._launcher.take(text)

    def _start(self, origin: Origin, text: str) -> None:
        if any(mark in text for mark in _CHAINED):
            self._forget_handled(origin)
        uncaught = origin.rank is not None or self._launcher.summary_rank is not None
        if _TRACEBACK in text:
            self._begin(origin, Traceback(text, uncaught))
        elif any(mark in text for mark in _HARMLESS):
            self._close(origin)
            self._harmless.add(origin)
        elif found := _OUR_WARNING.search(text):
            self._warnings.append(found[0])
        elif found := _OUR_CRASH.search(text):
            rank = int(found[1])
            crash = Finding(Kind.CRASH, found[2].strip(), rank, *place_of(rank, text))
            self._begin(origin, CrashDump(text, crash))
        elif found := _PYTHON_CRASH.search(text):
            number = signal_named(found[1].strip())
            crash = Finding(Kind.CRASH, describe_signal(number) if number else found[0])
            self._begin(origin, CrashDump(text, crash))
        elif found := _OUR_ERROR.search(text):
            self._begin(origin, Traceback(text, uncaught, message=found[0]))
        elif any(mark in text for mark in _NATIVE):
            self._take_native_error(origin, text)

    def _take_native_error(self, origin: Origin, text: str) -> None:
        if found := _NATIVE_ERROR.search(text):
            kind = classify(found[1], Kind.CRASH)
            prefix = "SIGABRT (aborted) on a C++ exception: " if kind is Kind.CRASH else ""
            self._add(origin, Finding(kind, prefix + found[1]))
        elif classify(text, Kind.PRINTED) is Kind.WAITED:
            self._add(origin, Finding(Kind.WAITED, text.rpartition("] ")[2]))

    def _begin(self, origin: Origin, block: Traceback | CrashDump) -> None:
        self._close(origin)
        self._open[origin] = block
        self._active.add(origin)

    def _close(self, origin: Origin) -> None:
        if block := self._open.pop(origin, None):
            finding = block.finding()
            if origin in self._harmless:
                self._harmless.remove(origin)
                if finding.kind is not Kind.CRASH:
                    return
            if not _TORCHRUNS_OWN.match(finding.message):
                self._add(origin, finding)

    def _add(self, origin: Origin, finding: Finding) -> None:
        quoted = self._launcher.summary_rank
        if origin.rank is not None:
            self._ranks[origin._replace(rank=None)] = origin.rank
        elif finding.rank is not None or quoted is not None:
            origin = Origin(rank=quoted if finding.rank is None else finding.rank)
        if self._launcher.cancelled and _follows_cancellation(finding):
            finding.kind, finding.blames = Kind.STOPPED, ()
        finding.while_handling = self._handled.pop(origin, "")
        key = (origin, finding.kind)
        if finding.kind is Kind.PRINTED:  # Only a process's last traceback can have been fatal.
            self._found.pop(key, None)
        self._repeats |= key in self._found and finding.kind is Kind.EXCEPTION and quoted is None
        self._found.setdefault(key, finding)
        self._latest[origin] = finding

    def _forget_handled(self, origin: Origin) -> None:
        """Keeps only the last exception of a chain, unless a peer caused an earlier one."""
        self._close(origin)
        if self._launcher.summary_rank is not None:
            origin = Origin(rank=self._launcher.summary_rank)
        for kind in (Kind.EXCEPTION, Kind.PRINTED):
            if (origin, kind) in self._found and self._found[origin, kind] is self._latest[origin]:
                self._handled[origin] = self._found.pop((origin, kind)).message

    def finish(self) -> Evidence:
        for origin in list(self._open):
            self._close(origin)
        labels_are_ranks = all(
            {label.task, label.local_rank} <= {None, rank} for label, rank in self._ranks.items()
        )
        for (origin, _), finding in self._found.items():
            finding.rank = self._rank_of(origin, labels_are_ranks)
        findings = _infer_missing_ranks([*self._found.values(), *self._launcher.findings()])
        notes = []
        if self._launcher.failures_without_summary > 0:
            notes.append(
                "torchrun restarted the ranks, or the log is cut off. This is the first failure."
            )
        elif self._repeats:
            notes.append("A rank failed more than once in one log. This is the first time.")
        if self._launcher.out_of_memory:
            notes.append("Slurm says that the kernel killed a process for lack of memory.")
        return Evidence(findings, list(self._warnings), notes)

    def _rank_of(self, origin: Origin, labels_are_ranks: bool) -> int | None:
        task, local_rank, rank = origin
        if rank is not None:
            return rank
        if local_rank is not None:
            if origin in self._ranks:
                return self._ranks[origin]
            if ranks := self._launcher.ranks_by_local_rank.get(local_rank):
                return min(ranks) if len(ranks) == 1 else None
            return local_rank if labels_are_ranks and task is None else None
        return task if labels_are_ranks and not self._launcher.saw_torchrun else None


def _follows_cancellation(finding: Finding) -> bool:
    if finding.kind is Kind.PEER:
        return "failed first" not in finding.message  # That may be why the job was cancelled.
    return finding.kind in (Kind.LOST_CONNECTION, Kind.ABORTED)


def _infer_missing_ranks(findings: list[Finding]) -> list[Finding]:
    """Gives a finding without a rank to the only rank that is known to have ended that way."""
    reported = {f.rank for f in findings if f.kind not in FROM_LAUNCHER}
    suspects: dict[str, set[int]] = {}
    for finding in findings:
        if finding.rank is None:
            continue
        if finding.kind is Kind.CRASH or finding.kind is Kind.KILLED:
            suspects.setdefault(finding.message.partition(" ")[0], set()).add(finding.rank)
        elif finding.kind is Kind.EXITED and finding.rank not in reported:
            suspects.setdefault("exit", set()).add(finding.rank)
    for finding in findings:
        if finding.rank is None and finding.kind in (Kind.CRASH, Kind.KILLED, Kind.PRINTED):
            way = "exit" if finding.kind is Kind.PRINTED else finding.message.partition(" ")[0]
            if len(suspects.get(way, ())) == 1:
                (finding.rank,) = suspects[way]
    return findings
