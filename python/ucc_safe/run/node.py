"""What the agents of a job tell each other, through the store of their rendezvous."""

import contextlib
import json
import time
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store
from torch.distributed import DistStoreError

from ucc_safe import _compat, _worker
from ucc_safe._timed_store import TimedStore

_STORE_SECONDS = 10.0
_HEARTBEAT_SECONDS = 0.5
_SILENCE_SECONDS = 10.0  # The job is over once no node has had a member for this long.
_LINGER_SECONDS = 2.0  # The same, once a worker has finished.


class Node:
    def __init__(self, rendezvous_store: Store, run_id: str) -> None:
        tcp: Any = _compat.innermost_store(rendezvous_store)
        prefix = f"ucc_safe/run/1/{run_id}"
        self.store_address = f"{tcp.host} {tcp.port} {prefix}"
        # On a connection of its own, since a call that hangs blocks all others.
        self._store = TimedStore(PrefixStore(prefix, tcp.clone()), _STORE_SECONDS)
        self._number = 0
        self._updates = self._activity = 0
        self._last_heartbeat = self._last_activity = time.monotonic()
        self.joined: set[str] = set()  # Ids of this node's workers.
        self.lost: set[str] = set()
        self.job_has_finished = False

    def register(self, number: int, assignment: dict[str, Any]) -> None:
        """Keeps what the rendezvous has assigned to this node, for one that takes its place."""
        self._number = number
        self._store.add(f"heartbeat/{number}", 1)
        self._store.set(f"assignment/{number}", json.dumps(assignment))

    def has_started(self, number: int) -> bool:
        return self._store.get(f"assignment/{number}") is not None

    def take_over(self, number: int) -> dict[str, Any]:
        self._number = number
        assignment: dict[str, Any] = json.loads(self._store.get(f"assignment/{number}") or "")
        return assignment

    def find_lost_node(self) -> int | None:
        """Waits for a node's heartbeats to stop, and claims it. Returns None if the job ends."""
        nodes = range(self.take_over(0)["nodes"])
        with contextlib.suppress(DistStoreError):
            while not self.job_is_over():
                before = [self._store.add(f"heartbeat/{number}", 0) for number in nodes]
                time.sleep(6 * _HEARTBEAT_SECONDS)
                self._read_updates([], has_members=False)
                for number, count in enumerate(before):
                    key = f"heartbeat/{number}"
                    is_silent = self._store.add(key, 0) == count
                    if is_silent and self._store.add(key, 1) == count + 1:  # The first claim wins.
                        return number
        return None

    def synchronize(self, worker_ids: list[str], has_members: bool) -> None:
        """Updates `joined` and `lost`, and sends a heartbeat."""
        if has_members:
            self._last_activity = time.monotonic()
        with contextlib.suppress(DistStoreError):
            self._read_updates(worker_ids, has_members)
            if time.monotonic() > self._last_heartbeat + _HEARTBEAT_SECONDS:
                self._last_heartbeat = time.monotonic()
                self._store.add(f"heartbeat/{self._number}", 1)
                self._store.add("activity", int(has_members))

    def announce_finish(self) -> None:
        if not self.job_has_finished:
            with contextlib.suppress(DistStoreError):
                self._store.set("finished")
                self._store.add(_worker.UPDATES, 1)
        self.job_has_finished = True

    def job_is_over(self) -> bool:
        """True if no node has had a member of the job for a while."""
        limit = _LINGER_SECONDS if self.job_has_finished else _SILENCE_SECONDS
        return time.monotonic() > self._last_activity + limit

    def _read_updates(self, worker_ids: list[str], has_members: bool) -> None:
        if (updates := self._store.add(_worker.UPDATES, 0)) != self._updates:
            self.joined = {one for one in worker_ids if self._store.get(_worker.JOINED + one)}
            self.lost = {one for one in worker_ids if self._store.get(_worker.LOST + one)}
            self.job_has_finished |= self._store.get("finished") is not None
            self._updates = updates
        if not has_members and (activity := self._store.add("activity", 0)) != self._activity:
            self._activity, self._last_activity = activity, time.monotonic()
