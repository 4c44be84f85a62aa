"""Carrying on without the ranks that were lost."""

import hashlib
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store, TCPStore

from ucc_safe import _backend, _compat, _registration
from ucc_safe.errors import BootstrapError, Error, PeerError
from ucc_safe.wording import name_ranks

T = TypeVar("T")

_POLL_SECONDS = 0.002
_DIAGNOSIS_SECONDS = 1.0  # For the monitor to explain an error.
_CONNECT_TIMEOUT = timedelta(seconds=2)

# How often each set of survivors has shrunk, so that no shrink takes an earlier one's proposal.
_shrinks: Counter[tuple[int, ...]] = Counter()
# A shrink that raised, and that a later call takes up again.
_unfinished: "_Shrink | None" = None


def shrink(*, allow_minority: bool = False, timeout: timedelta | None = None) -> list[int]:
    """Replaces the default group by one of the surviving ranks, and returns their former ranks.

    Every survivor must call it. Ranks are renumbered in order, and all other groups are destroyed.

    Ranks that are silent, and not known to be dead, may be running behind a network partition. So
    only a majority goes on, unless `allow_minority` is set; the others get a PeerError. `timeout`
    bounds the wait for the other survivors, and is the default group's if not given.
    """
    global _unfinished
    if timeout is not None and not isinstance(timeout, timedelta):
        raise TypeError(f"timeout must be a datetime.timedelta, not {timeout!r}")
    if dist.is_initialized() or _unfinished is None:
        backend = _backend.require(None)
        assert dist.group.WORLD is not None
        group_timeout, device = backend.options._timeout, dist.group.WORLD.bound_device_id
        if backend.size() == 1:
            _renew_world_of_one(group_timeout, device)
            return [0]
        if backend.job is None:
            raise ValueError("cannot shrink: the default group has been shut down")
        _unfinished = _Shrink(backend.job, backend.job.world, group_timeout, device)
    former_ranks = _unfinished.run(allow_minority, timeout)
    _unfinished = None
    return former_ranks


def _first_group_name(size: int, renewals: int) -> int:
    """The same on all survivors, and far from those of the job's earlier default groups."""
    return 1_000_000 * size + 1000 * renewals


def _renew_world_of_one(timeout: timedelta, device: torch.device | None) -> None:
    dist.destroy_process_group()
    _shrinks[()] += 1
    _compat.disown_meshes(_first_group_name(1, _shrinks[()]))
    dist.init_process_group(
        _registration.NAME,
        store=HashStore(),
        rank=0,
        world_size=1,
        timeout=timeout,
        device_id=device,
    )


class _AnotherLoss(Exception):
    """The survivors have changed during an attempt."""


@dataclass
class _Shrink:
    """The first survivor hosts a new store and proposes it through the job's monitor.

    Making the group on it is the agreement: that succeeds only if exactly these survivors come.
    Knowledge of losses only grows, so all soon try with the same set.
    """

    job: Any
    former_world: list[int]  # The job's members, by their former ranks.
    group_timeout: timedelta
    device: torch.device | None
    hosted: TCPStore | None = None
    limit: timedelta = field(init=False)

    def run(self, allow_minority: bool, timeout: timedelta | None) -> list[int]:
        self.limit = timeout or self.group_timeout or timedelta(days=3650)
        # Another rank's error may have brought the caller here before the news of the loss.
        if self.survivors() == self.former_world:
            self.loses_another(self.former_world)
        while True:
            survivors = self.survivors()
            self.check_right_to_go_on(survivors, allow_minority)
            if dist.is_initialized():
                self.job.fail_groups()
                dist.destroy_process_group()
            try:
                self.attempt(survivors)
                return self.former_ranks(survivors)
            except _AnotherLoss:
                pass
            except Error:
                if not self.loses_another(survivors):
                    raise

    def survivors(self) -> list[int]:
        gone = self.job.is_silent_by_member()
        return [member for member in self.former_world if member not in gone]

    def former_ranks(self, members: list[int]) -> list[int]:
        return [self.former_world.index(member) for member in members]

    def check_right_to_go_on(self, survivors: list[int], allow_minority: bool) -> None:
        if self.job.member not in survivors:
            own = self.former_ranks([self.job.member])
            raise PeerError(
                f"cannot shrink: {name_ranks(own)} is this process, which the others have given "
                "up and excluded",
                own,
            )
        is_silent = self.job.is_silent_by_member()
        silent = self.former_ranks([one for one in self.former_world if is_silent.get(one)])
        if len(survivors) <= len(silent) and not allow_minority:
            raise PeerError(
                f"cannot shrink: {name_ranks(silent)} cannot be reached, but may be running, and "
                f"{len(survivors)} of {len(survivors) + len(silent)} is no majority. If no other "
                "part of the job goes on, call shrink(allow_minority=True).",
                silent,
            )

    def loses_another(self, survivors: list[int]) -> bool:
        deadline = time.monotonic() + _DIAGNOSIS_SECONDS
        while self.survivors() == survivors and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return self.survivors() != survivors

    def attempt(self, survivors: list[int]) -> None:
        key = (self.job.id, *survivors)
        digest = hashlib.blake2b(repr((key, _shrinks[key])).encode(), digest_size=8).digest()
        store = self.find_store(survivors, int.from_bytes(digest, "little"))
        store.set_timeout(self.group_timeout)
        self.job.world = survivors
        _compat.disown_meshes(_first_group_name(len(survivors), _shrinks[key]))
        try:
            dist.init_process_group(
                _registration.NAME,
                store=PrefixStore(digest.hex(), store),
                rank=survivors.index(self.job.member),
                world_size=len(survivors),
                timeout=self.group_timeout,
                pg_options=_backend.Continuing(self.job, self.limit),
                device_id=self.device,
            )
        except Error as error:
            former = self.former_ranks([survivors[rank] for rank in error.ranks])
            message = (
                f"cannot shrink, because of former {name_ranks(former)}. In the new numbering:"
            )
            raise type(error)(f"{message}\n  {error}", former) from None
        _shrinks[key] += 1

    def find_store(self, survivors: list[int], attempt: int) -> Store:
        host = survivors[0]
        address = self.job.address_of(host)
        if host == self.job.member:
            self.hosted = self.hosted or _host_store(address)
            self.job.propose(attempt, self.hosted.port)
            return self.hosted
        port = self.await_value(lambda: self.job.proposed_port(host, attempt), survivors)
        connection = _Connection(address, port)
        return self.await_value(connection.store, survivors)

    def await_value(self, look: Callable[[], T | None], survivors: list[int]) -> T:
        started = time.monotonic()
        while (value := look()) is None:
            if self.survivors() != survivors:
                raise _AnotherLoss
            if time.monotonic() - started > self.limit.total_seconds():
                host = self.former_ranks(survivors[:1])
                raise BootstrapError(
                    f"cannot shrink: {name_ranks(host)} is alive, but did not call shrink() within "
                    f"the timeout of {self.limit.total_seconds():g} s",
                    host,
                )
            time.sleep(_POLL_SECONDS)
        return value


def _host_store(address: str) -> TCPStore:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family)
    port = listener.getsockname()[1]
    return TCPStore(
        address, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
    )


class _Connection:
    """Connects on a thread, since TCPStore heeds neither Ctrl-C nor the loss of its host."""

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
