"""Connects ranks to one TCPStore when they know its host, but no free port there.

The store binds any free port. Until all ranks have arrived, its process announces that port to
everyone who connects to a discovery port: the first free one of a few derived from the job's name.
The announcement identifies the job, so jobs that share a host cannot mix. Clients send nothing.
"""

import errno
import hashlib
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import timedelta

from torch.distributed import DistStoreError, Store, TCPStore  # type: ignore[attr-defined]

from ..wording import name_ranks
from .launch import LOOPBACK, Launch, StoreLocation

_PORTS = range(20000, 29000)  # Below torch's 29400 and 29500, and Linux's ephemeral ports.
_CANDIDATES = 8
_ANNOUNCEMENT = struct.Struct("!32sH")  # The job's digest and the store's port.
_ANSWER_SECONDS = 2.0
_POLL_SECONDS = 0.05
_WARNING_SECONDS = 120.0
_ARRIVED = "ucc_safe/arrived"

# Servers by port. They outlive their groups, or a rank that calls init() again early could connect
# to one that is about to close.
_servers: dict[int, Store] = {}


def open_at_any_port(location: StoreLocation, launch: Launch, timeout: timedelta) -> Store:
    if location.serves:
        return _serve(location, launch, timeout)
    store = TCPStore(*_find(location, launch, timeout), timeout=timeout)
    store.set(f"{_ARRIVED}/{launch.rank}", "")
    store.add(_ARRIVED, 1)
    return store


def open_at_port(location: StoreLocation, port: int, size: int, timeout: timedelta) -> Store:
    # No wait for workers: creating the group waits for them, and can say who is missing.
    host, serves = location.host, location.serves
    store = TCPStore(host, port, size, serves, timeout, wait_for_workers=False, multi_tenant=True)
    if serves:
        _servers[port] = store
    return store


def candidate_ports(job: str) -> list[int]:
    numbers = struct.unpack_from(f"!{_CANDIDATES}I", _digest(job))
    return [_PORTS[number % len(_PORTS)] for number in numbers]


def _digest(job: str) -> bytes:
    return hashlib.sha256(os.fsencode(f"ucc_safe beacon 1 {job}")).digest()


def _serve(location: StoreLocation, launch: Launch, timeout: timedelta) -> Store:
    listener = _listen(location, 0)
    port = listener.getsockname()[1]
    store = TCPStore(
        LOOPBACK, port, is_master=True, timeout=timeout, master_listen_fd=listener.detach()
    )
    announcement = _ANNOUNCEMENT.pack(_digest(location.job), port)

    def who_is_missing() -> str:
        others = (rank for rank in range(launch.world_size) if rank != launch.rank)
        missing = name_ranks(rank for rank in others if not store.check([f"{_ARRIVED}/{rank}"]))
        return f"{missing} did not reach ucc_safe.init() or cannot reach {location.host}"

    with _listen_for_discovery(location) as discovery:
        discovery.settimeout(_POLL_SECONDS)
        for _ in _attempts(launch, timeout, who_is_missing):
            if store.add(_ARRIVED, 0) >= launch.world_size - 1:
                break
            with suppress(TimeoutError, ConnectionError), discovery.accept()[0] as client:
                client.sendall(announcement)
    return store


def _listen_for_discovery(location: StoreLocation) -> socket.socket:
    ports = candidate_ports(location.job)
    for port in ports:
        try:
            return _listen(location, port)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise DistStoreError(f"ports {ports} are all in use: set MASTER_PORT to a free one")


def _listen(location: StoreLocation, port: int) -> socket.socket:
    if location.host == LOOPBACK:
        return socket.create_server((LOOPBACK, port), backlog=socket.SOMAXCONN)
    # Bind all addresses, because a host often resolves its own name to 127.0.1.1.
    dual = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual else socket.AF_INET
    return socket.create_server(
        ("", port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
    )


def _find(location: StoreLocation, launch: Launch, timeout: timedelta) -> tuple[str, int]:
    """Returns the store's address and port."""
    addresses, ports = _resolve(location.host), candidate_ports(location.job)

    def where_we_looked() -> str:
        return (
            f"the job's first process did not answer on {location.host} ({', '.join(addresses)}), "
            f"ports {ports}: it did not reach ucc_safe.init(), or MASTER_ADDR and MASTER_PORT "
            "must name an address and a port that this host can reach"
        )

    for attempt in _attempts(launch, timeout, where_we_looked):
        sweep, index = divmod(attempt, len(ports) * len(addresses))
        if sweep and not index:
            time.sleep(min(sweep, 10) * _POLL_SECONDS)
        address, port = addresses[index % len(addresses)], ports[index // len(addresses)]
        if store_port := _ask(address, port, location.job):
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
    """Returns the store's port, or 0 if this job does not answer here."""
    try:
        with socket.create_connection((address, port), _ANSWER_SECONDS) as connection:
            digest, store_port = _ANNOUNCEMENT.unpack(connection.recv(_ANNOUNCEMENT.size))
    except (OSError, struct.error):
        return 0
    return int(store_port) if digest == _digest(job) else 0


def _attempts(launch: Launch, timeout: timedelta, problem: Callable[[], str]) -> Iterator[int]:
    """Yields attempt numbers until the timeout, then raises. Warns once after a long wait."""
    start, warned, attempt = time.monotonic(), False, 0
    while (waited := time.monotonic() - start) < timeout.total_seconds():
        if waited > _WARNING_SECONDS and not warned:
            warned = True
            warning = f"still waiting to start after {waited:.0f} s: {problem()}"
            print(f"[ucc_safe rank {launch.rank}] warning: {warning}", file=sys.stderr)
        yield attempt
        attempt += 1
    raise DistStoreError(f"timed out after {timeout.total_seconds():g} s: {problem()}")
