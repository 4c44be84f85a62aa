"""What a worker of `ucc-safe run --max-replacements` tells the agents, through their store.

A worker's id is its RANK. That of a replacement has a suffix, as in "3-5f0c2a91".
"""

import contextlib
import json
import os
import re
from typing import Any

from torch._C._distributed_c10d import Store
from torch.distributed import DistStoreError

from ucc_safe._timed_store import TimedStore

STORE_VARIABLE = "UCC_SAFE_RUN_STORE"  # The host, the port and the prefix of the keys.
SUFFIX_VARIABLE = "UCC_SAFE_RUN_SUFFIX"
ID = re.compile(r"[0-9]{1,10}(-.+)?")

# Keys. The first two are followed by a worker's id. The last counts changes, for agents to poll.
JOINED, LOST, UPDATES = "joined/", "lost/", "updates"

_STORE_SECONDS = 5.0


def rank_of(worker_id: str) -> int:
    return int(worker_id.partition("-")[0])


class Worker:
    def __init__(self, store: Store) -> None:
        self.store = store
        self.is_replacement = bool(os.environ.get(SUFFIX_VARIABLE))
        self.id = os.environ["RANK"] + os.environ.get(SUFFIX_VARIABLE, "")
        self.full_size = int(os.environ["WORLD_SIZE"])
        self._timed = TimedStore(self.store, _STORE_SECONDS)
        self.job_id: int | None = None
        self.ids: list[str] = []  # By job rank.

    def enter(self, job: Any, ids: list[str]) -> None:
        """Records that this worker is now in `job`, which is None for a world of one."""
        is_first = not self.ids
        self.job_id, self.ids = job and job.id, ids
        if is_first:
            self._announce([JOINED + self.id])

    def ids_in_world(self, job: Any) -> list[str]:
        return [self.ids[member] for member in job.world] if job else [self.id]

    def report_lost(self, members: set[int]) -> None:
        """Asks the agents of these job ranks to kill and replace them."""
        if members:
            self._announce([LOST + self.ids[member] for member in members])

    def wins_tie(self, survivors: list[int]) -> bool:
        """True for at most one part of the job: the first to ask, or later a subset of it."""
        key, own = f"tie/{self.job_id}", json.dumps(survivors)
        try:
            winners = self._timed.compare_set(key, "", own)
            if set(survivors) < set(json.loads(winners)):
                winners = self._timed.compare_set(key, winners, own)
        except (DistStoreError, ValueError, TypeError):
            return False
        return winners == own

    def _announce(self, keys: list[str]) -> None:
        with contextlib.suppress(DistStoreError):  # The job goes on, without replacements.
            for key in keys:
                self._timed.set(key)
            self._timed.add(UPDATES, 1)


current: Worker | None = None  # Set by ucc_safe.init().


def of(job: Any) -> Worker | None:
    """Returns this process's record, if the launcher replaces the lost ranks of `job`."""
    return current if current and (job is None or job.id == current.job_id) else None
