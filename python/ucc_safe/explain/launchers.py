"""Reads what torchrun, srun, mpirun and the like say about how processes ended."""

import re
import signal
from collections import Counter
from collections.abc import Iterator

from .findings import SURVIVABLE, Finding, Kind, Process
from .limits import check_process_count
from .lines import named_fields
from .rank_map import RankMap

LAUNCHER_EVENTS = {"restart", "summary", "closing", "subject", "exit", "tasks", Kind.EXITED}
LAUNCHER_EVENTS |= {Kind.KILLED, Kind.OUT_OF_MEMORY, Kind.HOST_DOWN}

_AFTER_CANCELLING = (Kind.KILLED, Kind.EXITED, Kind.LOST_CONNECTION, Kind.PEER, Kind.ABORTED)

# By number, by name, and by the first word of the description.
_SIGNALS = {
    key: number
    for number in signal.Signals
    for key in (str(number.value), number.name, re.split(r"\W", str(signal.strsignal(number)))[0])
}


def describe_exit(how: str, kind: Kind) -> tuple[Kind, str]:
    """Describes a signal or a negative exit code. Signals but SIGABRT and SIGTERM get `kind`."""
    number = _SIGNALS.get(re.split(r"\W", how.lstrip("-"))[0])
    if how.startswith("Out Of Memory"):
        return kind, "died of SIGKILL (out of memory)"
    if number is None:
        return Kind.EXITED, how.lower()
    reason = "killed, or out of memory" if number == signal.SIGKILL else signal.strsignal(number)
    special = {signal.SIGABRT: Kind.SIGNAL, signal.SIGTERM: Kind.STOPPED}
    return special.get(number, kind), f"died of {number.name} ({str(reason).lower()})"


class LauncherMessages:
    """Follows what the launchers say in one log."""

    def __init__(self, rank_map: RankMap) -> None:
        self.failures: Counter[object] = Counter()  # How many each torchrun reported.
        self.summary_rank: int | None = None  # Whose traceback torchrun's summary quotes.
        self._counts: Counter[object] = Counter()
        self._rank_map = rank_map
        self._stopped_by: set[Kind] = set()
        self._closed: set[tuple[int | None, int | None]] = set()  # Workers that torchrun stopped.
        # By launcher: the process that a message of several lines is about.
        self._subjects: dict[int | None, Process] = {}

    @property
    def restarted(self) -> bool:
        """By default torchrun says nothing of a restart, but it prints no summary before one."""
        runs = max(self._counts["summary"], len(self.failures))
        return self._counts["restart"] > 0 or self.failures.total() > runs

    def on_event(self, key: object, match: re.Match[str], writer: Process) -> Iterator[Finding]:
        fields, named = match.groupdict(), named_fields(match)
        # A line's prefix is the launcher's own, and gives only the host of the process meant.
        by_torchrun = key == "closing" or "local_rank" in named
        process = Process(host=writer.host, task=writer.task if by_torchrun else None)
        if key in ("subject", "exit"):
            process = self._subjects.pop(writer.task, process)
            named |= {"task": writer.task} if by_torchrun else {}
        process = process._replace(**named)
        self._rank_map.add(process)
        worker = (process.task, process.pid)
        if process.pid and (by_torchrun or process.local_rank is not None):
            header = match.string[max(match.start() - 150, 0) : match.start()]
            # Each torchrun is told apart by its prefix and by the pid in its log's header.
            torchrun = (writer, *re.findall(r" (\d+) \S*api\.py", header)[-1:])
            if torchrun not in self.failures and (key != "exit" or not self.failures):
                self._rank_map.workers.add(worker)  # Restarted workers must not count twice.
            if key is Kind.EXITED:
                self.failures[torchrun] += 1
        self._counts[key] += 1
        if key == "closing":
            self._closed.add(worker)
        elif key == "subject":
            self._subjects[writer.task], self.summary_rank = process, process.rank
        elif key == "tasks":
            kind, message = describe_exit(fields["message"].strip(), Kind.KILLED)
            for task in _new_tasks(fields["tasks"], self._rank_map.tasks_seen):
                yield Finding(kind, message, process._replace(task=task))
        elif how := fields.get("signal") or fields.get("code"):
            kind, message = describe_exit(
                how if "-" in how or fields.get("signal") else "", Kind.KILLED
            )
            kind = Kind.STOPPED if worker in self._closed else kind
            yield Finding(kind, message or f"exited with exit code {how}", process)
        elif isinstance(key, Kind):
            said = re.split(r"\. |Process name", match[0])[0]
            yield Finding(key, said or "exited with an error", process)

    def demote_if_stopped(self, finding: Finding) -> None:
        """What fails once the job is being stopped is no cause."""
        kind, message = finding.kind, finding.message
        if kind in (Kind.CANCELLED, Kind.EXPIRED):
            self._stopped_by.add(kind)
        elif self._stopped_by and kind not in (Kind.HOST_DOWN, Kind.OUT_OF_MEMORY, *SURVIVABLE):
            # A failure is often why a job is cancelled, and its output may come late.
            own = kind not in _AFTER_CANCELLING or re.search(r"failed first|\(out of mem", message)
            if Kind.EXPIRED in self._stopped_by or not own:
                finding.kind, finding.blames = Kind.STOPPED, ()


def _new_tasks(tasks: str, seen: bytearray) -> Iterator[int]:
    """Yields 0, 2, 3 and 4 for "0,2-4". Tasks seen before take no time."""
    for first, last in re.findall(r"(\d{1,9})(?:-(\d{1,9}))?", tasks):
        check_process_count(end := int(last or first) + 1)
        task = int(first)
        while (task := seen.find(0, task, end)) >= 0:
            seen[task] = 1
            yield task
