"""The newcomers that wait in a store, and the exchange by which rank 0 picks them.

A newcomer writes its request under the first free number. Rank 0 pings it, to see that it is still
alive, and writes an answer. The first answer stands; to try again, a newcomer takes a new number.
"""

import contextlib
import importlib.metadata
import itertools
import json
import os
import secrets
import socket
import sys
import time
from datetime import timedelta
from typing import Any

from torch._C._distributed_c10d import PrefixStore, Store

from ucc_safe import _native, _worker
from ucc_safe._timed_store import TimedStore
from ucc_safe.errors import BootstrapError
from ucc_safe.recovery import polls

PREFIX = "ucc_safe/join/1"  # With the version of this exchange.
POLL_SECONDS = 0.02
_PING_SECONDS = 1.0
_STORE_SECONDS = 1.0  # Short, since the whole job waits for rank 0.

Record = dict[str, Any]


def _what_must_match() -> dict[str, str]:
    rows = [row for row in _native.load().settings() if row["must_match"]]
    version = {"the version of ucc_safe": importlib.metadata.version("ucc_safe")}
    return version | {row["name"]: row["value"] for row in rows}


def _parse(text: str, **types: type) -> Record | None:
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        record: Record = json.loads(text)
        if all(isinstance(record[name], kind) for name, kind in types.items()):
            return record
    return None


def await_plan(store: Store, worker_id: str, timeout: timedelta) -> tuple[int, Record]:
    """The newcomer's side. Returns its rank in the grown job, and the plan of that job."""
    timed = TimedStore(PrefixStore(PREFIX, store), timeout.total_seconds())
    process = f"{socket.gethostname()}, pid {os.getpid()}"
    request = {"process": process, "worker": worker_id, "must_match": _what_must_match()}
    own = json.dumps(request | {"nonce": secrets.token_hex(8)})
    numbers = (n for n in itertools.count() if timed.compare_set(f"{n}/request", "", own) == own)
    number, answered_ping = next(numbers), None
    for _ in polls(timeout.total_seconds(), POLL_SECONDS):
        if (answer := timed.get(f"{number}/answer")) is None:
            if (ping := timed.get(f"{number}/ping")) and ping != answered_ping:
                timed.set(f"{number}/pong", answered_ping := ping)
        elif accepted := _parse(answer, rank=int, plan=dict):
            return accepted["rank"], accepted["plan"]
        elif refused := _parse(answer, refusal=str):
            raise BootstrapError(f"cannot join: {refused['refusal']}")
        else:
            number = next(numbers)
    timed.compare_set(f"{number}/answer", "", "withdrawn")
    raise BootstrapError(
        f"cannot join: no job has admitted this process within {timeout.total_seconds():g} s"
    )


class WaitingList:
    """Rank 0's side. Its methods raise DistStoreError if the store does not answer."""

    def __init__(self, store: Store) -> None:
        self._timed = TimedStore(PrefixStore(PREFIX, store), _STORE_SECONDS)
        self._next = 0
        self._requests: dict[int, Record] = {}  # Those that had no answer when last seen.

    def pick(self, at_least: int, members: list[str]) -> dict[int, str]:
        """Returns the worker ids of live newcomers by their numbers, or none if too few wait.

        Under the launcher, one whose rank is in use stays on the list.
        """
        self._read_new_requests()
        if not self._requests:
            return {}
        taken = {_worker.rank_of(one) for one in members if one}
        picked = {}
        for number, request in self._requests.items():
            if not (worker_id := request["worker"]):
                picked[number] = ""
            elif (rank := _worker.rank_of(worker_id)) not in taken:
                picked[number] = worker_id
                taken.add(rank)
        if len(picked) < max(at_least, 1):
            return {}
        alive = self._ping(list(picked))
        return {number: picked[number] for number in alive} if len(alive) >= at_least else {}

    def accept(self, number: int, rank: int, plan: Record) -> None:
        self._answer(number, json.dumps({"rank": rank, "plan": plan}))

    def _answer(self, number: int, answer: str) -> None:
        self._requests.pop(number, None)
        self._timed.compare_set(f"{number}/answer", "", answer)

    def _read_new_requests(self) -> None:
        while (text := self._timed.get(f"{self._next}/request")) is not None:
            if self._timed.get(f"{self._next}/answer") is None:
                self._consider(self._next, text)
            self._next += 1

    def _consider(self, number: int, text: str) -> None:
        request = _parse(text, process=str, worker=str, must_match=dict)
        if not request or (request["worker"] and not _worker.ID.fullmatch(request["worker"])):
            return self._answer(number, json.dumps({"refusal": "the request is malformed"}))
        for name, ours in _what_must_match().items():
            if (theirs := request["must_match"].get(name)) != ours:
                refusal = (
                    f"the newcomer ({request['process']!r:.300}) is refused, because {name} is "
                    f"{theirs!r:.300} there and {ours!r} in the job"
                )
                print(f"[ucc_safe rank 0] warning: {refusal}", file=sys.stderr)
                return self._answer(number, json.dumps({"refusal": refusal}))
        self._requests[number] = request
        return None

    def _ping(self, numbers: list[int]) -> list[int]:
        """Returns the newcomers that reply. The others are taken off the list."""
        ping, deadline = secrets.token_hex(8), time.monotonic() + _PING_SECONDS
        silent = [number for number in numbers if self._timed.get(f"{number}/answer") is None]
        asked = list(silent)
        for number in asked:
            self._timed.set(f"{number}/ping", ping)
        while silent and time.monotonic() < deadline:
            time.sleep(POLL_SECONDS / 4)
            silent = [number for number in silent if self._timed.get(f"{number}/pong") != ping]
        alive = [number for number in asked if number not in silent]
        for number in set(numbers) - set(alive):
            self._answer(number, "silent")
        return alive
