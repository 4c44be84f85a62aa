"""`shrink()`: continues a job without the ranks that were lost."""

import functools
import hashlib
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from ucc_safe import _backend, _compat, _native, _worker
from ucc_safe._timed_store import call_on_thread
from ucc_safe.errors import AbortedError, BootstrapError, Error, PeerError
from ucc_safe.launchers.listener import listen_for_store
from ucc_safe.wording import name_ranks

FOREVER = timedelta(days=3650)
_POLL_SECONDS = 0.002
_DETECTION_SECONDS = 1.0  # How long the failure detector may need to notice a loss.
_CONNECT_TIMEOUT = timedelta(seconds=2)
# Exit reasons that count as a loss, not as a bug in the program: a crash, a GPU error, a partition.
_LOSS_REASON = re.compile(r"SIG[A-Z]+ \(|torch\.AcceleratorError|ucc_safe\.PeerError")

lock = threading.RLock()  # Held for a whole shrink or growth. Guards the variables below.
# How often each job has shrunk to each set of survivors, so that no shrink uses an old store.
_shrinks: Counter[tuple[int, ...]] = Counter()
_unfinished: "_Shrink | None" = None  # A shrink that raised, which the next call resumes.
_last_result: list[int] = []


def shrink(*, allow_minority: bool = False, timeout: timedelta | None = None) -> list[int]:
    """Replaces the default group by one of the surviving ranks, and returns their former ranks.

    Every survivor must call it. Ranks are renumbered in order, and all other groups are destroyed.

    Unreachable ranks may still be running behind a network partition. So only a majority continues,
    unless `allow_minority` is set; the others get a PeerError. `timeout` bounds the wait for the
    other survivors, and defaults to the default group's.
    """
    global _last_result
    _backend.check_timeout(timeout)
    earlier_result = _last_result
    with lock:
        if _last_result is earlier_result:  # Otherwise another thread has shrunk meanwhile.
            _last_result = _shrink(allow_minority, timeout)
        return list(_last_result)


def _shrink(allow_minority: bool, timeout: timedelta | None) -> list[int]:
    shrink = _unfinished
    if dist.is_initialized() or shrink is None:
        backend = _backend.require(None)
        assert dist.group.WORLD is not None
        group_timeout, device = backend.options._timeout, dist.group.WORLD.bound_device_id
        if backend.size() == 1:
            dist.destroy_process_group()
            _init_world(HashStore(), 0, 1, None, timeout=group_timeout, device_id=device)
            return [0]
        if backend.job is None:
            raise ValueError("cannot shrink: the default group has been shut down")
        shrink = _Shrink(backend.job, backend.job.world, group_timeout, device, backend)
    shrink.aborts_before = shrink.former and shrink.former.aborts
    # A peer's error can arrive before our failure detector has noticed the loss.
    shrink.wait_for_loss(shrink.former_world)
    return shrink.run(allow_minority, timeout)


def move_to(job: Any, group_timeout: timedelta, device: torch.device | None = None) -> list[int]:
    """Makes the live ranks of `job` the default group, which keeps its device if there is one."""
    if dist.group.WORLD is not None:
        device = dist.group.WORLD.bound_device_id
        dist.destroy_process_group()
    return _Shrink(job, job.world, group_timeout, device).run(allow_minority=False, timeout=None)


def lost_members(job: Any) -> set[int]:
    """The job ranks that are gone, except those that left or whose program raised an error."""
    return {
        member
        for member, (kind, reason) in job.peer_states().items()
        if kind in ("unreachable", "died") or (kind == "failed" and _LOSS_REASON.match(reason))
    }


def _init_world(store: Store, rank: int, size: int, tag: int | None, **options: Any) -> None:
    _compat.remove_rank_prefix()
    with _compat.new_group_names(size, tag):
        dist.init_process_group("ucc_safe", store=store, rank=rank, world_size=size, **options)


def polls(seconds: float, pause: float = _POLL_SECONDS) -> Iterator[None]:
    """Yields after each pause for that long, not counting time spent suspended."""
    while seconds > 0:
        started = time.monotonic()
        yield
        time.sleep(pause)
        seconds -= min(time.monotonic() - started, 0.5)


@dataclass
class _Shrink:
    """The first survivor hosts a new store, and announces it through the failure detector.

    Creating the group on that store is the consensus step: it succeeds only if all ranks have the
    same list of survivors. Losses are never forgotten, so retries converge on one list.
    """

    job: Any
    former_world: list[int]  # For each former rank, its rank in the original job.
    group_timeout: timedelta
    device: torch.device | None
    former: Any = None  # The old default group's backend. abort() on it ends the shrink.
    aborts_before: int | None = None
    hosted: TCPStore | None = None

    def run(self, allow_minority: bool, timeout: timedelta | None) -> list[int]:
        global _unfinished
        _unfinished = self
        while True:
            self.raise_if_aborted()
            survivors = self.survivors()
            self.check_quorum(survivors, allow_minority)
            if dist.is_initialized():
                self.job.fail_groups()
                dist.destroy_process_group()
            try:
                self.attempt(survivors, timeout or self.group_timeout or FOREVER)
                break
            except Error:
                if not self.wait_for_loss(survivors):
                    raise
        _unfinished = None
        if worker := _worker.of(self.job):
            worker.report_lost(lost_members(self.job) & (set(self.former_world) - set(survivors)))
        return self.former_ranks(survivors)

    def raise_if_aborted(self) -> None:
        if self.former and self.former.aborts != self.aborts_before:
            own = self.former_ranks([self.job.member])
            raise AbortedError(f"cannot shrink: {name_ranks(own)} aborted the group", own)

    def survivors(self) -> list[int]:
        gone = self.job.peer_states()
        return [member for member in self.former_world if member not in gone]

    def former_ranks(self, members: list[int]) -> list[int]:
        return [self.former_world.index(member) for member in members]

    def check_quorum(self, survivors: list[int], allow_minority: bool) -> None:
        if self.job.member not in survivors or (self.job.is_excluded() and not allow_minority):
            own = self.former_ranks([self.job.member])
            raise PeerError(
                f"cannot shrink: {name_ranks(own)} is this process, which the others have given "
                "up and excluded",
                own,
            )
        kinds = {member: kind for member, (kind, _) in self.job.peer_states().items()}
        silent = [
            rank for rank, one in enumerate(self.former_world) if kinds.get(one) == "unreachable"
        ]
        worker = _worker.of(self.job)
        if len(survivors) == len(silent) and worker and worker.wins_tie(survivors):
            return
        if len(survivors) <= len(silent) and not allow_minority:
            raise PeerError(
                f"cannot shrink: {name_ranks(silent)} cannot be reached, but may be running, and "
                f"{len(survivors)} of {len(survivors) + len(silent)} is no majority. If no other "
                "part of the job goes on, call shrink(allow_minority=True).",
                silent,
            )

    def wait_for_loss(self, survivors: list[int]) -> bool:
        return any(self.survivors() != survivors for _ in polls(_DETECTION_SECONDS))

    def attempt(self, survivors: list[int], limit: timedelta) -> None:
        key = (self.job.id, *survivors)
        digest = hashlib.blake2b(repr((key, _shrinks[key])).encode(), digest_size=8).digest()
        attempt_id = int.from_bytes(digest, "little")
        store = self.find_store(survivors, attempt_id, limit.total_seconds())
        store.set_timeout(self.group_timeout)
        self.job.world = survivors
        try:
            _init_world(
                PrefixStore(digest.hex(), store),
                survivors.index(self.job.member),
                len(survivors),
                attempt_id,
                timeout=self.group_timeout,
                pg_options=_backend.ShrinkOptions(self.job, limit, self.former),
                device_id=self.device,
            )
        except Error as error:
            former = self.former_ranks([survivors[rank] for rank in error.ranks])
            message = (
                f"cannot shrink, because of former {name_ranks(former)}. In the new numbering:"
            )
            raise type(error)(f"{message}\n  {error}", former) from None
        _shrinks[key] += 1

    def find_store(self, survivors: list[int], attempt_id: int, seconds: float) -> Store:
        host = survivors[0]
        address = self.job.address_of(host)
        if host == self.job.member:
            self.hosted = self.hosted or _host_store(address)
            self.job.propose(attempt_id, self.hosted.port)
            return self.hosted
        connecting: Future[Store | None] | None = None
        for _ in polls(seconds):
            self.raise_if_aborted()
            if self.survivors() != survivors:
                break  # run() catches the error below, and tries again.
            if connecting and connecting.done():
                if (store := connecting.result()) is not None:
                    return store
                connecting = None
            if not connecting and (port := self.job.proposed_port(host, attempt_id)):
                connecting = call_on_thread(functools.partial(_connect, address, port))
        late = self.former_ranks([host])
        raise BootstrapError(
            f"cannot shrink: {name_ranks(late)} is alive, but did not call shrink() within the "
            f"timeout of {seconds:g} s",
            late,
        )


def _host_store(address: str) -> TCPStore:
    port, listener = listen_for_store(address, 0)
    if listener is None:
        raise BootstrapError(f"cannot shrink: {address} has no free port", [])
    _native.load().guard_store(listener)
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener
    )


def _connect(address: str, port: int) -> Store | None:
    try:
        return TCPStore(address, port, timeout=_CONNECT_TIMEOUT)
    except RuntimeError:
        time.sleep(0.1)  # Before the next try.
        return None
