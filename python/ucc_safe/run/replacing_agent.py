"""The agent of `--max-replacements`, which replaces a lost worker and spares the others.

The survivors decide who is lost. A failure that they do not recover from fails the job.
"""

import contextlib
import os
import re
import secrets
import signal
import sys
import time
from dataclasses import dataclass
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, Worker, WorkerGroup, WorkerState
from torch.distributed.elastic.multiprocessing.errors import ProcessFailure

from ucc_safe import _worker

from .agent import Agent
from .node import Node
from .reports import Reports

_LOSS_ERROR = re.compile("AcceleratorError|PeerError")  # Any other is a bug in the program.
_SHRINK_SECONDS = 1800  # torch's default timeout: survivors may be busy for that long.


@dataclass
class _Process:
    """The latest process of one local rank."""

    worker: Worker
    handler: Any
    suffix: str  # Empty for a worker that started the job.
    exit_code: int | None = None
    exited_at: float = 0

    @property
    def id(self) -> str:
        return f"{self.worker.global_rank}{self.suffix}"

    def poll(self) -> None:
        if self.exit_code is None and (code := self.handler.proc.poll()) is not None:
            if code:
                self.kill()  # Kills its children, which may hold the GPU.
            self.exit_code, self.exited_at = code, time.monotonic()

    def kill(self) -> None:
        if self.exit_code is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.handler.proc.pid, signal.SIGKILL)


class ReplacingAgent(Agent):
    def __init__(self, max_replacements: int, reports: Reports, **options: Any) -> None:
        super().__init__(reports, **options)
        self._max_replacements, self._replacements = max_replacements, 0
        self._node: Node

    def _rendezvous(self, worker_group: WorkerGroup) -> None:
        """Starts the job with the other nodes or, if it is running, takes a lost node's place."""
        handler: Any = worker_group.spec.rdzv_handler
        handler.shutdown = lambda: True  # It would hang if the store's host is lost.
        is_static = handler.get_backend() == "static"
        store = handler.next_rendezvous().store if is_static else handler._store
        self._node = Node(store, handler.get_run_id())
        os.environ[_worker.STORE_VARIABLE] = self._node.store_address
        os.environ[_worker.SUFFIX_VARIABLE] = ""
        if self._node.has_started(handler.rank if is_static else 0):
            os.environ[_worker.SUFFIX_VARIABLE] = _new_suffix()
            worker_group.store = store
            self._take_over(handler.rank if is_static else self._node.find_lost_node())
            return
        super()._rendezvous(worker_group)
        if not is_static:
            handler._stop_heartbeats()  # They would hang too.
        assert worker_group.group_rank is not None
        assignment = {
            "nodes": worker_group.group_world_size,
            "master": [worker_group.master_addr, worker_group.master_port],
            "workers": [
                [one.global_rank, one.role_rank, one.world_size, one.role_world_size]
                for one in worker_group.workers
            ],
        }
        self._node.register(worker_group.group_rank, assignment)

    def _take_over(self, number: int | None) -> None:
        if number is None:
            sys.exit("ucc-safe run: the job has ended, and needs no other node")
        group: Any = self._worker_group
        assignment = self._node.take_over(number)
        if (count := len(assignment["workers"])) != group.spec.local_world_size:
            sys.exit(f"ucc-safe run: to replace node {number}, pass --nproc-per-node={count}")
        _say(f"the job is running; this node takes the place of node {number}")
        group.group_rank, group.group_world_size = number, assignment["nodes"]
        group.master_addr, group.master_port = assignment["master"]
        group.workers = [Worker(local, *ranks) for local, ranks in enumerate(assignment["workers"])]

    def _invoke_run(self, role: str = "") -> RunResult:
        group = self._worker_group
        self._initialize_workers(group)
        processes = [
            _Process(worker, handler, os.environ[_worker.SUFFIX_VARIABLE])
            for worker, handler in zip(group.workers, self._handlers(), strict=True)
        ]
        while (has_succeeded := self._step(processes)) is None:
            time.sleep(group.spec.monitor_interval)
        for process in processes:
            if not self._is_member(process):
                process.kill()
        if has_succeeded:
            ranks = [worker.global_rank for worker in group.workers]
            return RunResult(WorkerState.SUCCEEDED, return_values=dict.fromkeys(ranks))
        self._await_survivors()
        self._stop_workers(group)
        for process in filter(self._is_member, processes):
            process.poll()
        failures = {
            one.worker.global_rank: self._failure(one) for one in processes if self._has_failed(one)
        }
        if not failures:
            sys.exit("ucc-safe run: the job has ended before this node's workers could join it")
        return RunResult(WorkerState.FAILED, failures=failures)

    def _step(self, processes: list[_Process]) -> bool | None:
        """Returns whether this node has succeeded, or None while the job is running."""
        for process in processes:  # First, since a worker updates the store before it exits.
            process.poll()
        running = [one for one in processes if one.exit_code is None]
        self._node.synchronize([one.id for one in processes], any(map(self._is_member, running)))
        for process in processes:
            if process.exit_code is None and process.id in self._node.lost:
                process.kill()  # It is frozen or cut off.
            elif self._has_failed(process) and not self._is_member(process):
                if not self._replace(process):
                    return False
            elif process.exit_code and process.id not in self._node.joined:
                return False  # The job has not started, or the script does not call init().
            elif process.exit_code and not self._may_yet_be_declared_lost(process):
                return False
        codes = [one.exit_code for one in processes if self._is_member(one)]
        if None in codes:
            return None
        if codes and not any(codes):
            self._node.announce_finish()
        if self._worker_group.group_world_size == 1 or self._node.job_is_over():
            return self._node.job_has_finished and not any(codes)
        return None

    def _may_yet_be_declared_lost(self, process: _Process) -> bool:
        """Whether the survivors may yet go on without this worker, which has failed."""
        failure = self._failure(process)
        is_bug = (
            failure.exitcode > 0
            and os.path.isfile(failure.error_file)
            and not _LOSS_ERROR.search(str(failure.message))
        )
        return not is_bug and time.monotonic() < process.exited_at + _SHRINK_SECONDS

    def _has_failed(self, process: _Process) -> bool:
        """A worker that is cut off may catch the error, and exit with 0."""
        return bool(process.exit_code) or (process.exit_code == 0 and process.id in self._node.lost)

    def _is_member(self, process: _Process) -> bool:
        has_joined = not process.suffix or process.id in self._node.joined
        return has_joined and process.id not in self._node.lost

    def _failure(self, process: _Process) -> ProcessFailure:
        assert self._pcontext and process.exit_code is not None
        local_rank, pid = process.worker.local_rank, process.handler.proc.pid
        error_file = self._pcontext.error_files[local_rank]
        return ProcessFailure(local_rank, pid, process.exit_code, error_file)

    def _replace(self, process: _Process) -> bool:
        assert self._pcontext
        worker, handler, failure = process.worker, process.handler, self._failure(process)
        how = failure.signal_name() if failure.exitcode < 0 else f"exit code {failure.exitcode}"
        what = f"lost rank {worker.global_rank} (pid {failure.pid}, {how})"
        if self._replacements == self._max_replacements:
            _say(f"{what}, and all {self._max_replacements} replacements are used up")
            return False
        self._replacements += 1
        _say(f"{what}; starting replacement {self._replacements} of {self._max_replacements}")
        self._reports.ignore_those_so_far()
        if os.path.isfile(failure.error_file):
            os.remove(failure.error_file)
        process.suffix, process.exit_code = _new_suffix(), None
        environment = os.environ | self._pcontext.envs[worker.local_rank]
        environment[_worker.SUFFIX_VARIABLE] = process.suffix
        # Reuse the old handler, which keeps the logs open.
        handler.proc = handler._popen(handler.proc.args, environment)
        worker.id = handler.proc.pid
        return True


def _new_suffix() -> str:
    return f"-{secrets.token_hex(4)}"


def _say(message: str) -> None:
    print(f"ucc-safe run: {message}", file=sys.stderr, flush=True)
