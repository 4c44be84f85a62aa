"""Works out ranks and hosts from the pids, tasks and local ranks that logs give."""

import re

from .findings import Evidence, Position, Process
from .limits import MAX_RANKS, check_process_count
from .lines import named_fields


class RankMap:
    """Shared by all logs of a job, since one log may give the rank of a pid in another."""

    def __init__(self, evidence: Evidence) -> None:
        self.tasks_seen = bytearray(MAX_RANKS)
        self.workers: set[tuple[int | None, int | None]] = set()  # torchrun's, by task and pid.
        self._evidence, self._processes = evidence, evidence.processes
        self._world_size = self._highest_rank = 0
        self._by_pid: dict[int | None, dict[str | None, int]] = {}  # Pids repeat across hosts.
        self._first_ranks: dict[int | None, set[int]] = {}  # Each torchrun's lowest, by task.
        self._tasks_are_ranks = True

    def add(self, process: Process) -> None:
        rank, host, pid, task, local_rank = process
        if rank is None:
            return
        known = self._processes.get(rank, process)
        self._processes[rank] = Process(rank, known.host or host, known.pid or pid)
        self._highest_rank = max(self._highest_rank, rank)
        check_process_count(len(self._processes))
        self._tasks_are_ranks &= task in (None, rank)
        if pid:
            self._by_pid.setdefault(pid, {})[_short(host)] = rank
        if local_rank is not None:
            self._first_ranks.setdefault(task, set()).add(rank - local_rank)

    def on_fact(self, key: object, match: re.Match[str], writer: Process) -> None:
        named = writer._replace(task=None, local_rank=None)._replace(**named_fields(match))
        if key == "address" and named.host:
            self._evidence.hosts[match["address"]] = named.host
        elif key == "position":  # It gives the rank within the group.
            made, done = max(int(match["made"]), 0), max(int(match["done"]), 0)
            rank = named.rank if match["group"] == "0" else writer.rank
            # Before torch 2.5 each rank numbers its own groups, so subgroups share numbers.
            if rank is not None and (match["global"] or rank == named.rank):
                group = self._evidence.positions.setdefault(match["group"], {})
                group.setdefault(rank, Position(min(made, done + 1), made > done))
        elif (size := int(match.groupdict().get("size") or self._world_size)) >= self._world_size:
            self._world_size = min(size, MAX_RANKS)  # Smaller groups number their ranks anew.
            self.add(named)

    def finish(self) -> None:
        """Gives ranks to the findings, and says which ranks the logs cover."""
        for finding in self._evidence.findings:
            finding.process = finding.process._replace(rank=self._rank_of(finding.process))
        first = self._first_rank(None) or 0
        one_host = range(first, first + len(self.workers))
        covered = one_host and all(rank in one_host for rank in self._processes)
        world = range(max(self._world_size, len(one_host)))
        self._evidence.ranks.update(one_host if covered else world)
        for finding in self._evidence.findings:
            self.add(finding.process)

    def _rank_of(self, process: Process) -> int | None:
        rank, host, pid, task, local_rank = process
        if rank is not None:
            return rank
        hosts = self._by_pid.get(pid, {})
        if len(hosts) == 1 and (not host or None in hosts):
            return min(hosts.values())
        if _short(host) in hosts:
            return hosts[_short(host)]
        if local_rank is not None:
            first = self._first_rank(task)
            return None if first is None else first + local_rank
        return task if self._tasks_are_ranks and not self.workers else None

    def _first_rank(self, task: int | None) -> int | None:
        if first_ranks := self._first_ranks.get(task):
            return min(first_ranks) if len(first_ranks) == 1 else None
        # Without a summary, only a job that shows no sign of a second host starts at rank 0.
        count = len(self.workers) or self._world_size or MAX_RANKS
        one_host = self._world_size <= count and self._highest_rank < count
        return 0 if one_host and not task and not self._first_ranks else None


def _short(host: str | None) -> str | None:
    return host.partition(".")[0] if host and host[0].isalpha() else host
