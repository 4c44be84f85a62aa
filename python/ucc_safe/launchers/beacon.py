"""Brings ranks that know a host, but no free port on it, to one store.

The store takes whichever port the kernel gives it. Until all ranks have arrived, a beacon tells
that port to whoever connects. The beacon listens on the first free one of a few ports derived from
the job's name, and its greeting names the job, so jobs that share a host cannot mix. It never reads
from a connection, and those who look for it never write to one.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from datetime import timedelta

from torch.distributed import DistStoreError, Store, TCPStore  # type: ignore[attr-defined]

from ..wording import name_ranks
from .launch import LOOPBACK, Launch, MeetingPlace

_PORTS = range(20000, 29000)  # Below torch's 29400 and 29500, and Linux's ephemeral ports.
_CANDIDATES = 8
_GREETING = struct.Struct("!32sH")  # The job's digest and the store's port.
_ANSWER_SECONDS = 2.0
_POLL_SECONDS = 0.05
_WARNING_SECONDS = 120.0
_ARRIVED = "ucc_safe/arrived"

# By port. They outlive their groups: a rank that is first to init again would otherwise connect to
# a server that is about to close.
_servers: dict[int, Store] = {}


def meet(place: MeetingPlace, launch: Launch, timeout: timedelta) -> Store:
    """Returns the job's store, on a port that nobody had to choose."""
    if place.serves:
        return _serve(place, launch, timeout)
    address, port = _find(place, launch, timeout)
    store = TCPStore(address, port, timeout=timeout)
    store.set(f"{_ARRIVED}/{launch.rank}", "")
    store.add(_ARRIVED, 1)
    return store


def meet_at_port(place: MeetingPlace, port: int, size: int, timeout: timedelta) -> Store:
    """Returns the job's store, on a port that the user chose."""
    # Our roll call waits for the others, and can say who is missing.
    store = TCPStore(
        place.host, port, size, place.serves, timeout, wait_for_workers=False, multi_tenant=True
    )
    if place.serves:
        _servers[port] = store
    return store


def candidate_ports(job: str) -> list[int]:
    numbers = struct.unpack_from(f"!{_CANDIDATES}I", _digest(job))
    return [_PORTS[number % len(_PORTS)] for number in numbers]


def _digest(job: str) -> bytes:
    return hashlib.sha256(os.fsencode(f"ucc_safe beacon 1 {job}")).digest()


def _serve(place: MeetingPlace, launch: Launch, timeout: timedelta) -> Store:
    listener = _listen(place, 0)
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
    )
    greeting = _GREETING.pack(_digest(place.job), port)

    def who_is_missing() -> str:
        others = (rank for rank in range(launch.world_size) if rank != launch.rank)
        missing = [rank for rank in others if not store.check([f"{_ARRIVED}/{rank}"])]
        return f"{name_ranks(missing)} did not reach ucc_safe.init() or cannot reach {place.host}"

    with _listen_as_beacon(place) as beacon:
        beacon.settimeout(_POLL_SECONDS)
        for _ in _attempts(launch, timeout, who_is_missing):
            if store.add(_ARRIVED, 0) >= launch.world_size - 1:
                break
            with contextlib.suppress(TimeoutError, ConnectionError), beacon.accept()[0] as visitor:
                visitor.sendall(greeting)
    return store


def _listen_as_beacon(place: MeetingPlace) -> socket.socket:
    ports = candidate_ports(place.job)
    for port in ports:
        try:
            return _listen(place, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise DistStoreError(f"ports {ports} are all in use: set MASTER_PORT to a free one")


def _listen(place: MeetingPlace, port: int) -> socket.socket:
    if place.host == LOOPBACK:
        return socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    # On every address: a host's own name often resolves to 127.0.1.1 there, and only there.
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=both
    )


def _find(place: MeetingPlace, launch: Launch, timeout: timedelta) -> tuple[str, int]:
    """Returns the store's address and port."""
    addresses, ports = _resolve(place.host), candidate_ports(place.job)

    def where_we_looked() -> str:
        return (
            f"the job's first process did not answer on {place.host} ({', '.join(addresses)}), "
            f"ports {ports}: it did not reach ucc_safe.init(), or MASTER_ADDR and MASTER_PORT "
            "must name an address and a port that this host can reach"
        )

    for attempt in _attempts(launch, timeout, where_we_looked):
        sweep, index = divmod(attempt, len(ports) * len(addresses))
        if sweep and not index:
            time.sleep(min(sweep, 10) * _POLL_SECONDS)
        address, port = addresses[index % len(addresses)], ports[index // len(addresses)]
        if store_port := _ask(address, port, place.job):
            break
    return address, store_port


def _resolve(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError) as error:
        raise DistStoreError(
            f"cannot resolve {host!r} on {socket.gethostname()} ({error}): "
            "set MASTER_ADDR to an address of rank 0's host"
        ) from error
    return list(dict.fromkeys(str(entry[4][0]) for entry in found))


def _ask(address: str, port: int, job: str) -> int:
    """Returns the store's port, or 0 if this job's beacon is not here."""
    try:
        with socket.create_connection((address, port), _ANSWER_SECONDS) as connection:
            digest, store_port = _GREETING.unpack(connection.recv(_GREETING.size))
    except (OSError, struct.error):
        return 0
    return int(store_port) if digest == _digest(job) else 0


def _attempts(launch: Launch, timeout: timedelta, trouble: Callable[[], str]) -> Iterator[int]:
    """Counts up until the timeout, then raises. Warns once if that takes long."""
    start, warned, attempt = time.monotonic(), False, 0
    while (waited := time.monotonic() - start) < timeout.total_seconds():
        if waited > _WARNING_SECONDS and not warned:
            warned = True
            warning = f"still waiting to start after {waited:.0f} s: {trouble()}"
            print(f"[ucc_safe rank {launch.rank}] warning: {warning}", file=sys.stderr)
        yield attempt
        attempt += 1
    raise DistStoreError(f"timed out after {timeout.total_seconds():g} s: {trouble()}")
