"""Reads one interleaved log as a stream, and keeps only how each process failed."""

import copy
import re
from collections.abc import Iterable

from .findings import OUR_ERRORS, SURVIVABLE, Evidence, Finding, Kind, Process
from .launchers import LAUNCHER_EVENTS, LauncherMessages, describe_exit
from .limits import check_log_size, check_process_count
from .lines import clean, named_fields, split_line
from .patterns import OTHERS, Table, classify, table
from .rank_map import RankMap
from .tracebacks import TracebackParser

_EVENTS, _FACTS = table("events"), table("facts")
_ALARM = re.compile("|".join(row.pattern for _, row in table("alarms")), re.MULTILINE)


class LogReader:
    def __init__(self, evidence: Evidence, rank_map: RankMap) -> None:
        self._evidence, self._rank_map = evidence, rank_map
        self._launcher = LauncherMessages(rank_map)
        self._parsers: dict[Process, TracebackParser] = {}
        self._found: dict[object, Finding] = {}  # In order of appearance. Repeats share a key.
        self._first_attempt: Evidence | None = None  # As it stood when torchrun saw a failure.
        self._survivable: dict[object, int] = {}  # For keys of _found: steps logged since.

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
                    self._on_line(process, part, events, facts)
            check_process_count(len(self._parsers) // 4)  # A process may have a few prefixes.
        if any(parser.in_traceback for parser in self._parsers.values()):
            self._add(Finding(Kind.UNCLEAR, "a traceback that is cut off"))
        found = list(self._found.values())
        if self._launcher.restarted and (first := self._first_attempt):
            found, self._evidence.positions = first.findings, first.positions
            self._evidence.notes.append("torchrun restarted the ranks. This is the first failure.")
        self._evidence.findings += dict.fromkeys(found)

    def _on_line(self, process: Process, line: str, events: Table, facts: Table) -> None:
        self._rank_map.add(process)
        parser = self._parsers.get(_writer(process))
        if parser and parser.extend(line):
            return
        for key, pattern in facts:
            for match in pattern.finditer(line):
                self._rank_map.on_fact(key, match, process)
        matches = [(key, match) for key, pattern in events for match in pattern.finditer(line)]
        end = 0
        for key, match in sorted(matches, key=lambda pair: pair[1].start()):
            if match.start() >= end:
                self._on_event(key, match, process)
                # The rest of the line is not this rank's, or torch would have tagged it.
                end, process = match.end(), process._replace(rank=None)
        if not matches:
            self._on_other(line, process, parser or TracebackParser(process))

    def _on_other(self, line: str, process: Process, parser: TracebackParser) -> None:
        exception = OTHERS["exception" if process.rank is None else "tagged_exception"]
        if parser.in_traceback and exception.match(line):
            self._add(parser.on_message(line.strip()[:2000], line))
        elif _ALARM.search(line):
            self._add(Finding(Kind.UNCLEAR, line.strip()[:2000]))
        elif self._survivable and OTHERS["progress"].search(line):
            self._on_progress(1)
        if not parser.in_traceback:
            parser.earlier = None
        if parser.finding and parser.finding.kind in OUR_ERRORS:
            parser.finding = None  # Later indented lines are not part of it.

    def _on_event(self, key: Kind | str, match: re.Match[str], process: Process) -> None:
        line, fields = match.string, match.groupdict()
        named = process._replace(**named_fields(match))
        parser = self._parsers.setdefault(_writer(process), TracebackParser(process))
        if key in LAUNCHER_EVENTS:
            for finding in self._launcher.on_event(key, match, process):
                self._add(finding)
            if self._launcher.failures and not self._first_attempt:
                positions = copy.deepcopy(self._evidence.positions)
                self._first_attempt = Evidence(list(self._found.values()), positions)
        elif key == "traceback":
            parser.on_header(line, named.rank if fields["rank"] else None)
        elif key == "quoted":
            parser.on_header(line, self._launcher.summary_rank)
        elif key == "frame":
            parser.on_frame(match[0], line)
        elif key == "thread":
            parser.on_thread(match[0])
        elif key == "chain":
            parser.earlier = parser.finding
        elif key == "success":
            self._on_progress(2)
        elif key == "exception":  # The match starts inside the name of its type.
            if not parser.in_traceback and OTHERS["metric"].match(match[0]):
                return
            before = line[max(match.start() - 200, 0) : match.start()]
            name = re.split(r"[^\w.]", before)[-1]
            if parser.in_traceback or "." in name or (name and before.strip(" +") == name):
                self._add(parser.on_message(name + match[0].strip(), line))
            else:
                self._add(Finding(Kind.UNCLEAR, name + match[0]))
        elif isinstance(key, Kind) and key in (Kind.HANDLED, Kind.UNCLEAR, Kind.EXCEPTION):
            # Such a line, as "Exception ignored in", tells the kind of the next traceback.
            parser.earlier = parser.earlier or Finding(key, process=named)
        elif isinstance(key, Kind):
            finding = Finding(key, (fields.get("message") or match[0]).strip())
            finding.process = named if process.rank is None else process
            if fields.get("signal"):
                finding.kind, finding.message = describe_exit(fields["signal"], key)
            self._add(parser.start(finding if key is Kind.LOGGED else classify(finding), line))

    def _add(self, finding: Finding) -> None:
        self._launcher.demote_if_stopped(finding)
        key = (finding.process, finding.kind, finding.peer)
        if self._found.get(key, finding).kind is not finding.kind:  # Later lines have changed it.
            self._add(self._found.pop(key))
        if finding.kind is Kind.STALL:  # The latest counts.
            self._found.pop(key, None)
        if self._found.setdefault(key, finding) is finding and finding.kind in SURVIVABLE:
            self._survivable[key] = 0

    def _on_progress(self, steps: int) -> None:
        """Marks errors as handled after two more steps, since one may have been under way."""
        self._survivable = {key: since + steps for key, since in self._survivable.items()}
        for key in [key for key, since in self._survivable.items() if since >= 2]:
            del self._survivable[key]
            if self._found[key].kind in SURVIVABLE:
                self._found[Kind.HANDLED] = Finding(Kind.HANDLED, self._found.pop(key).message)


def _writer(process: Process) -> Process:
    """Identifies a process by its rank if known, since its other prefixes may vary."""
    return process if process.rank is None else Process(process.rank)
