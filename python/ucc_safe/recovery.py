"""`shrink()`: continues a job without the ranks that were lost."""

import hashlib
import re
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from ucc_safe import _backend, _compat, _native, _worker
from ucc_safe.errors import BootstrapError, Error, PeerError
from ucc_safe.wording import name_ranks

T = TypeVar("T")

_POLL_SECONDS = 0.002
_DETECTION_SECONDS = 1.0  # How long the failure detector may need to notice a loss.
_CONNECT_TIMEOUT = timedelta(seconds=2)
# Exit reasons that need be no fault of the program: a crash, a GPU's error, being cut off.
_MISHAP = re.compile(r"SIG[A-Z]+ \(|torch\.AcceleratorError|ucc_safe\.PeerError")

# Shrinks so far to each set of survivors. It keeps a shrink from using an earlier one's store.
_shrinks: Counter[tuple[int, ...]] = Counter()
# A shrink that raised, and that the next call resumes.
_unfinished: "_Shrink | None" = None
lock = threading.RLock()  # Guards these, and is held for a whole shrink or growth.
_last_result: list[int] = []


def shrink(*, allow_minority: bool = False, timeout: timedelta | None = None) -> list[int]:
    """Replaces the default group by one of the surviving ranks, and returns their former ranks.

    Every survivor must call it. Ranks are renumbered in order, and all other groups are destroyed.

    Unreachable ranks may still be running behind a network partition. So only a majority continues,
    unless `allow_minority` is set; the others get a PeerError. `timeout` bounds the wait for the
    other survivors, and defaults to the default group's.
    """
    global _last_result
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
    earlier_result = _last_result
    with lock:
        if _last_result is earlier_result:  # Otherwise another thread has shrunk meanwhile.
            _last_result = _shrink(allow_minority, timeout)
        return list(_last_result)


def _shrink(allow_minority: bool, timeout: timedelta | None) -> list[int]:
    global _unfinished
    if dist.is_initialized() or _unfinished is None:
        backend = _backend.require(None)
        assert dist.group.WORLD is not None
        group_timeout, device = backend.options._timeout, dist.group.WORLD.bound_device_id
        if backend.size() == 1:
            dist.destroy_process_group()
            _init_world(HashStore(), 0, 1, (), timeout=group_timeout, device_id=device)
            return [0]
        if backend.job is None:
            raise ValueError("cannot shrink: the default group has been shut down")
        _unfinished = _Shrink(backend.job, backend.job.world, group_timeout, device)
    # A peer's error can arrive before our failure detector has noticed the loss.
    if _unfinished.survivors() == _unfinished.former_world:
        _unfinished.wait_for_loss(_unfinished.former_world)
    return _finish(_unfinished, allow_minority, timeout)


def move_to(job: Any, group_timeout: timedelta, device: torch.device | None) -> list[int]:
    """Replaces the default group, if any, by one of those in `job` that are still there."""
    if dist.is_initialized():
        dist.destroy_process_group()
    return _finish(_Shrink(job, job.world, group_timeout, device), False, None)


def _finish(shrink: "_Shrink", allow_minority: bool, timeout: timedelta | None) -> list[int]:
    global _unfinished
    _unfinished = shrink
    former_ranks = shrink.run(allow_minority, timeout)
    _unfinished = None
    if worker := _worker.of(shrink.job):
        lost = lost_members(shrink.job) - {shrink.former_world[rank] for rank in former_ranks}
        worker.report_lost([member for member in shrink.former_world if member in lost])
    return former_ranks


def lost_members(job: Any) -> set[int]:
    """The job ranks that are gone, except those that left or whose program raised an error."""
    return {
        member
        for member, (kind, reason) in job.peer_states().items()
        if kind in ("unreachable", "died") or (kind == "failed" and _MISHAP.match(reason))
    }


def _init_world(store: Store, rank: int, size: int, key: tuple[int, ...], **options: Any) -> None:
    key = key if size > 1 else ()  # A rank that is alone has no job.
    _compat.remove_rank_prefix()
    with _compat.new_group_names(size, _shrinks[key] + 1):
        dist.init_process_group("ucc_safe", store=store, rank=rank, world_size=size, **options)
    _shrinks[key] += 1


def polls(seconds: float, pause: float = _POLL_SECONDS) -> Iterator[None]:
    """Yields after each pause for that long, not counting time spent suspended."""
    while seconds > 0:
        started = time.monotonic()
        yield
        time.sleep(pause)
        seconds -= min(time.monotonic() - started, 0.5)


class _AnotherLoss(Exception):
    """The survivors have changed during an attempt."""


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
    hosted: TCPStore | None = None
    limit: timedelta = field(init=False)

    def run(self, allow_minority: bool, timeout: timedelta | None) -> list[int]:
        self.limit = timeout or self.group_timeout or timedelta(days=3650)
        while True:
            survivors = self.survivors()
            self.check_quorum(survivors, allow_minority)
            if dist.is_initialized():
                self.job.fail_groups()
                dist.destroy_process_group()
            try:
                self.attempt(survivors)
                return self.former_ranks(survivors)
            except _AnotherLoss:
                pass
            except Error:
                if not self.wait_for_loss(survivors):
                    raise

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

    def attempt(self, survivors: list[int]) -> None:
        key = (self.job.id, *survivors)
        digest = hashlib.blake2b(repr((key, _shrinks[key])).encode(), digest_size=8).digest()
        store = self.find_store(survivors, int.from_bytes(digest, "little"))
        store.set_timeout(self.group_timeout)
        self.job.world = survivors
        try:
            _init_world(
                PrefixStore(digest.hex(), store),
                survivors.index(self.job.member),
                len(survivors),
                key,
                timeout=self.group_timeout,
                pg_options=_backend.ShrinkOptions(self.job, self.limit),
                device_id=self.device,
            )
        except Error as error:
            former = self.former_ranks([survivors[rank] for rank in error.ranks])
            message = (
                f"cannot shrink, because of former {name_ranks(former)}. In the new numbering:"
            )
            raise type(error)(f"{message}\n  {error}", former) from None

    def find_store(self, survivors: list[int], attempt: int) -> Store:
        host = survivors[0]
        address = self.job.address_of(host)
        if host == self.job.member:
            self.hosted = self.hosted or _host_store(address)
            self.job.propose(attempt, self.hosted.port)
            return self.hosted
        port = self.poll(lambda: self.job.proposed_port(host, attempt), survivors)
        connection = _Connection(address, port)
        return self.poll(connection.store, survivors)

    def poll(self, get: Callable[[], T | None], survivors: list[int]) -> T:
        for _ in polls(self.limit.total_seconds()):
            if (value := get()) is not None:
                return value
            if self.survivors() != survivors:
                raise _AnotherLoss
        host = self.former_ranks(survivors[:1])
        raise BootstrapError(
            f"cannot shrink: {name_ranks(host)} is alive, but did not call shrink() within the "
            f"timeout of {self.limit.total_seconds():g} s",
            host,
        )


def _host_store(address: str) -> TCPStore:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    _native.load().guard_store(listener.fileno())
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class _Connection:
    """Connects on a thread, because TCPStore ignores both Ctrl-C and the loss of its host."""

    def __init__(self, address: str, port: int) -> None:
        self._address, self._port = address, port
        self._store: Store | None = None
        self._thread: threading.Thread | None = None

    def store(self) -> Store | None:
        if (self._thread is None or not self._thread.is_alive()) and self._store is None:
            self._thread = threading.Thread(target=self._connect, daemon=True)
            self._thread.start()
        return self._store

    def _connect(self) -> None:
        try:
            self._store = TCPStore(self._address, self._port, timeout=_CONNECT_TIMEOUT)
        except RuntimeError:
            time.sleep(0.1)  # Before the next try.
