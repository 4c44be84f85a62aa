"""Reads one interleaved log as a stream, and keeps only how each process failed."""

import copy
import re
from collections.abc import Iterable

from .findings import OUR_ERRORS, SURVIVABLE, Evidence, Finding, Kind, Process
from .launchers import LAUNCHER_EVENTS, LauncherMessages, ending
from .limits import check_log_size, check_process_count
from .lines import clean, named_fields, split_line
from .patterns import OTHERS, Table, classify, table
from .processes import Processes
from .tracebacks import Assembler

_EVENTS, _FACTS = table("events"), table("facts")
_ALARM = re.compile("|".join(row.pattern for _, row in table("alarms")), re.MULTILINE)


class LogReader:
    def __init__(self, evidence: Evidence, processes: Processes) -> None:
        self._evidence, self._processes = evidence, processes
        self._launcher = LauncherMessages(processes)
        self._assemblers: dict[Process, Assembler] = {}
        self._found: dict[object, Finding] = {}  # In order of appearance. Repeats share a key.
        self._first_attempt: Evidence | None = None
        self._survivable: dict[object, int] = {}  # With the lines of progress since.

    def read(self, chunks: Iterable[str]) -> None:
        """Takes the log in blocks of whole lines, and adds its findings to the evidence."""
        size, events = 0, _EVENTS
        for chunk in chunks:
            check_log_size(size := size + len(chunk))
            text, unfinished = clean(chunk), events or self._survivable
            self._evidence.empty &= not text.strip()
            # For speed, a block is split into lines only if something in it matches.
            events = [row for row in _EVENTS if row[1].search(text)]
            facts = [row for row in _FACTS if row[1].search(text)]
            if events or facts or unfinished or _ALARM.search(text):
                for process, part in (p for line in text.split("\n") for p in split_line(line)):
                    self._take(process, part, events, facts)
            check_process_count(len(self._assemblers) // 4)  # A process may have a few prefixes.
        if any(assembler.in_traceback for assembler in self._assemblers.values()):
            self._add(Finding(Kind.UNCLEAR, "a traceback that is cut off"))
        found = list(self._found.values())
        if self._launcher.restarted and (first := self._first_attempt):
            found, self._evidence.positions = first.findings, first.positions
            self._evidence.notes.append("torchrun restarted the ranks. This is the first failure.")
        self._evidence.findings += dict.fromkeys(found)

    def _take(self, process: Process, line: str, events: Table, facts: Table) -> None:
        self._processes.learn(process)
        assembler = self._assemblers.get(_writer(process))
        if assembler and assembler.take_detail(line):
            return
        for key, pattern in facts:
            for match in pattern.finditer(line):
                self._processes.take_fact(key, match, process)
        matches = [(key, match) for key, pattern in events for match in pattern.finditer(line)]
        end = 0
        for key, match in sorted(matches, key=lambda pair: pair[1].start()):
            if match.start() >= end:
                self._take_event(key, match, process)
                # The rest of the line is not this rank's, or torch would have tagged it.
                end, process = match.end(), process._replace(rank=None)
        if not matches:
            self._take_other(line, process, assembler or Assembler(process))

    def _take_other(self, line: str, process: Process, assembler: Assembler) -> None:
        exception = OTHERS["exception" if process.rank is None else "tagged_exception"]
        if assembler.in_traceback and exception.match(line):
            self._add(assembler.take_message(line.strip()[:2000], line))
        elif _ALARM.search(line):
            self._add(Finding(Kind.UNCLEAR, line.strip()[:2000]))
        elif self._survivable and OTHERS["progress"].search(line):
            self._job_went_on(1)
        if not assembler.in_traceback:
            assembler.earlier = None
        if assembler.finding and assembler.finding.kind in OUR_ERRORS:
            assembler.finding = None  # Later indented lines are not part of it.

    def _take_event(self, key: Kind | str, match: re.Match[str], process: Process) -> None:
        line, fields = match.string, match.groupdict()
        named = process._replace(**named_fields(match))
        assembler = self._assemblers.setdefault(_writer(process), Assembler(process))
        if key in LAUNCHER_EVENTS:
            for finding in self._launcher.take(key, match, process):
                self._add(finding)
            if self._launcher.failures and not self._first_attempt:
                positions = copy.deepcopy(self._evidence.positions)
                self._first_attempt = Evidence(list(self._found.values()), positions)
        elif key == "traceback":
            assembler.take_header(line, named.rank if fields["rank"] else None)
        elif key == "quoted":
            assembler.take_header(line, self._launcher.summary_rank)
        elif key == "frame":
            assembler.take_frame(match[0], line)
        elif key == "thread":
            assembler.take_thread(match[0])
        elif key == "chain":
            assembler.earlier = assembler.finding
        elif key == "success":
            self._job_went_on(2)
        elif key == "exception":  # The match starts inside the name of its type.
            if not assembler.in_traceback and OTHERS["metric"].match(match[0]):
                return
            before = line[max(match.start() - 200, 0) : match.start()]
            name = re.split(r"[^\w.]", before)[-1]
            if assembler.in_traceback or "." in name or (name and before.strip(" +") == name):
                self._add(assembler.take_message(name + match[0].strip(), line))
            else:
                self._add(Finding(Kind.UNCLEAR, name + match[0]))
        elif isinstance(key, Kind) and key in (Kind.HANDLED, Kind.UNCLEAR, Kind.EXCEPTION):
            # Such a line, as "Exception ignored in", tells the kind of the next traceback.
            assembler.earlier = assembler.earlier or Finding(key, process=named)
        elif isinstance(key, Kind):
            finding = Finding(key, (fields.get("message") or match[0]).strip())
            finding.process = named if process.rank is None else process
            if fields.get("signal"):
                finding.kind, finding.message = ending(fields["signal"], key)
            self._add(assembler.start(finding if key is Kind.LOGGED else classify(finding), line))

    def _add(self, finding: Finding) -> None:
        self._launcher.demote_if_stopped(finding)
        key = (finding.process, finding.kind, finding.peer)
        if self._found.get(key, finding).kind is not finding.kind:  # Later lines have changed it.
            self._add(self._found.pop(key))
        if finding.kind is Kind.STALL:  # The latest counts.
            self._found.pop(key, None)
        if self._found.setdefault(key, finding) is finding and finding.kind in SURVIVABLE:
            self._survivable[key] = 0

    def _job_went_on(self, steps: int) -> None:
        """After two steps, an error was not fatal. One step may have been under way."""
        self._survivable = {key: since + steps for key, since in self._survivable.items()}
        for key in [key for key, since in self._survivable.items() if since >= 2]:
            del self._survivable[key]
            if self._found[key].kind in SURVIVABLE:
                self._found[Kind.HANDLED] = Finding(Kind.HANDLED, self._found.pop(key).message)


def _writer(process: Process) -> Process:
    """A rank's other prefixes may change from line to line."""
    return process if process.rank is None else Process(process.rank)
