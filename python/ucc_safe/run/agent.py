"""torch's agent, except that survivors get time to report the cause of a failure."""

import signal
import time
from typing import Any

from torch.distributed.elastic.agent.server.api import RunResult, WorkerGroup
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent

from .reports import Reports

_GRACE_SECONDS = 3.0


class Agent(LocalElasticAgent):
    def __init__(self, reports: Reports, **options: Any) -> None:
        super().__init__(**options)
        self._reports = reports

    def _start_workers(self, worker_group: WorkerGroup) -> dict[int, Any]:
        if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:  # Now there are workers to stop.
            signal.signal(signal.SIGINT, signal.default_int_handler)
        self._reports.prepare()
        pids: dict[int, Any] = super()._start_workers(worker_group)
        return pids

    def _monitor_workers(self, worker_group: WorkerGroup) -> RunResult:
        if any(handler.proc.poll() for handler in self._handlers()):
            self._await_survivors()
        result: RunResult = super()._monitor_workers(worker_group)  # On a failure, it ends all.
        return result

    def _await_survivors(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        while time.monotonic() < deadline:
            if all(handler.proc.poll() is not None for handler in self._handlers()):
                return
            time.sleep(0.02)

    def _handlers(self) -> list[Any]:
        """By local rank. With --run-path there are none."""
        return list(getattr(self._pcontext, "subprocess_handlers", {}).values())
