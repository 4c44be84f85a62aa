"""Reads what torchrun, srun and mpirun say about how processes ended."""

import re
import signal
from collections.abc import Iterator

from .findings import Finding, Kind
from .limits import check_process_count

# Outside torchrun's summary, only lines with one of these matter.
MARKS = (
    *("ChildFailedError", "Root Cause (", "closing signal", "death signal", "failed (exitcode"),
    *("srun: error", "CANCELLED AT", "oom-kill", "oom_kill"),
    *("noticed that process rank", "Process name: [", "EXIT STRING"),
)

_NUMBER = r"(\d{1,9})"
_SUMMARY_FIELD = re.compile(rf" *(host|rank|exitcode) *: (\S+)(?: \(\w+: {_NUMBER}\))?")
_CLOSING = re.compile(rf"Sending process {_NUMBER} closing signal")
_FAILED = re.compile(rf"failed \(exitcode: (-?\d{{1,3}})\) local_rank: {_NUMBER} \(pid: {_NUMBER}")
_CANCELLED = re.compile(r"(?:JOB|STEP) \S+ ON \S+ CANCELLED AT [^*]*|Received \S+ death signal")
_OUT_OF_MEMORY = re.compile(r"Detected \d+ oom.kill event")
_SRUN = re.compile(r"srun: error: (\S+): tasks? ([\d,-]+): (.+)")
_OPENMPI_SIGNAL = re.compile(
    rf"noticed that process rank {_NUMBER} with PID {_NUMBER} on node (\S+)"
    r".*? signal (\d{1,3})"
)
_OPENMPI_EXIT = re.compile(rf"Process name: \[\S+,{_NUMBER}\]")
_MPICH = re.compile(r"EXIT STRING: .* \(signal (\d{1,3})\)")

_SIGNALS = {signal.strsignal(number): number for number in signal.Signals}
_SIGNALS["Floating-point exception"] = signal.SIGFPE  # faulthandler's spelling


def describe_signal(number: int) -> str:
    """Returns "SIGSEGV (segmentation fault)", as our own handler writes it."""
    if number == signal.SIGKILL:
        return "SIGKILL (killed, or out of memory)"
    try:
        return f"{signal.Signals(number).name} ({(signal.strsignal(number) or '').lower()})"
    except ValueError:
        return f"signal {number}"


def signal_named(description: str) -> int | None:
    return _SIGNALS.get(description.removesuffix(" (core dumped)"))


class LauncherMessages:
    """Collects the launchers' findings from one log."""

    def __init__(self) -> None:
        self.saw_torchrun = False
        self.cancelled = False  # If so, the launcher caused all later deaths.
        self.out_of_memory = False
        self.summary_rank: int | None = None  # The rank of the summary entry being read.
        self.ranks_by_local_rank: dict[int, set[int]] = {}
        self.failures_without_summary = 0  # torchrun prints no summary before a restart.
        self._in_summary = False
        self._host: str | None = None
        self._unfinished = ""  # The first line of a message that Open MPI wrapped.
        self._closed_pids: set[int] = set()
        self._by_pid: dict[int, Finding] = {}
        self._by_task: dict[int | None, Finding] = {}
        self._cancellation: list[Finding] = []

    @property
    def wants_next_line(self) -> bool:
        return self._in_summary or bool(self._unfinished)

    def take(self, line: str) -> None:
        if self._unfinished:
            self._take_mpirun(f"{self._unfinished} {line.strip()}")
            self._unfinished = ""
        self._take_torchrun(line)
        self._take_slurm(line)
        if not self._take_mpirun(line) and "noticed that process rank" in line:
            self._unfinished = line.rstrip()
        if not self.cancelled and (found := _CANCELLED.search(line)):
            self.cancelled = True
            self._cancellation.append(Finding(Kind.CANCELLED, found[0].strip()))
        check_process_count(max(len(self._closed_pids), len(self._by_pid), len(self._by_task)))

    def findings(self) -> list[Finding]:
        tasks = list(self._by_task.values())
        if self.saw_torchrun:  # Each task is then a torchrun, so task numbers are not ranks.
            tasks = [task for task in tasks if task.kind is Kind.KILLED]
            for task in tasks:
                task.rank = None
        return [*self._by_pid.values(), *tasks, *self._cancellation]

    def _take_torchrun(self, line: str) -> None:
        if "ChildFailedError:" in line or "Root Cause (" in line:
            self._in_summary = True
            self.failures_without_summary -= "Root Cause (" in line
        elif found := _CLOSING.search(line):
            self._closed_pids.add(int(found[1]))
        elif found := _FAILED.search(line):
            self._by_pid[int(found[3])] = self._from_exit_code(int(found[1]))
            self.failures_without_summary += 1
        elif self._in_summary and (found := _SUMMARY_FIELD.match(line)):
            self._take_summary_field(*found.groups())
        elif self.summary_rank is not None and line.lstrip().startswith("====="):
            self._in_summary, self.summary_rank = False, None
        else:
            return
        self.saw_torchrun = True

    def _take_summary_field(self, name: str, value: str, in_brackets: str | None) -> None:
        if name == "host":
            self._host = value
        elif in_brackets and re.fullmatch(r"-?\d{1,9}", value):
            number, pid = int(value), int(in_brackets)
            if name == "rank":
                self.summary_rank = abs(number)
                self.ranks_by_local_rank.setdefault(int(in_brackets), set()).add(abs(number))
                return
            closed = pid in self._closed_pids
            finding = Finding(Kind.STOPPED, "") if closed else self._from_exit_code(number)
            finding = self._by_pid.setdefault(pid, finding)
            finding.rank, finding.host, finding.pid = self.summary_rank, self._host, pid

    def _take_slurm(self, line: str) -> None:
        self.out_of_memory |= _OUT_OF_MEMORY.search(line) is not None
        if not (found := _SRUN.search(line)):
            return
        host, tasks, how = found[1], found[2], found[3].strip()
        if how == "Out Of Memory":
            template = Finding(Kind.KILLED, "SIGKILL (out of memory)")
        elif number := signal_named(how):
            template = self._from_exit_code(-number)
        else:
            template = Finding(Kind.EXITED, how.lower())
        for task in _expand(tasks):
            self._by_task.setdefault(task, Finding(template.kind, template.message, task, host))

    def _take_mpirun(self, line: str) -> bool:
        if found := _OPENMPI_SIGNAL.search(line):
            finding = self._from_exit_code(-int(found[4]))
            # Open MPI 4 prints a pid of 0.
            finding.rank, finding.pid, finding.host = int(found[1]), int(found[2]) or None, found[3]
        elif found := _OPENMPI_EXIT.search(line):
            finding = Finding(Kind.EXITED, "exited with an error", int(found[1]))
        elif found := _MPICH.search(line):
            # The pid that MPICH prints may be that of a rank it killed itself.
            finding = self._from_exit_code(-int(found[1]))
        else:
            return False
        self._by_task.setdefault(finding.rank, finding)
        return True

    def _from_exit_code(self, exit_code: int) -> Finding:
        if exit_code >= 0:
            return Finding(Kind.EXITED, f"exited with exit code {exit_code}")
        stopped = self.cancelled or -exit_code == signal.SIGTERM
        return Finding(Kind.STOPPED if stopped else Kind.KILLED, describe_signal(-exit_code))


def _expand(tasks: str) -> Iterator[int]:
    """Yields 0, 2, 3 and 4 for "0,2-4"."""
    spans = [(int(a), int(b or a)) for a, b in re.findall(rf"{_NUMBER}(?:-{_NUMBER})?", tasks)]
    check_process_count(sum(max(last - first + 1, 0) for first, last in spans))
    for first, last in spans:
        yield from range(first, last + 1)
