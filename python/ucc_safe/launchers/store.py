"""Hosts a job's TCPStore on one address, or connects to it.

If no port is given, the store binds any free one. Until all ranks have arrived, its process
announces that port to everyone who connects to a discovery port: the first free one of a few
derived from the job's name. The announcement identifies the job, so jobs that share a host cannot
mix. Clients send nothing.
"""

import hashlib
import itertools
import os
import socket
import struct
import sys
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import suppress
from datetime import timedelta

from torch.distributed import DistStoreError, TCPStore  # type: ignore[attr-defined]

from .. import _native
from .._timed_store import call_on_thread
from ..wording import name_ranks
from .launch import Launch
from .listener import listen, listen_for_store, own_address
from .location import LOOPBACK, StoreLocation

_PORTS = range(20000, 29000)  # Below torch's 29400 and 29500, and Linux's ephemeral ports.
_CANDIDATES = 8
_ANNOUNCEMENT = struct.Struct("!32sH")  # The job's digest and the store's port.
_ANSWER_SECONDS = 2.0
_POLL_SECONDS = 0.05
_WARNING_SECONDS = 120.0
_ARRIVED = "ucc_safe/arrived"


class Rendezvous:
    def __init__(self, location: StoreLocation, launch: Launch, timeout: timedelta) -> None:
        self._location, self._launch, self._timeout = location, launch, timeout
        self._started = time.monotonic()
        name = os.fsencode(f"ucc_safe beacon 1 {location.job}")
        self._digest = hashlib.sha256(name).digest()
        self._ports = [location.port] if location.port else candidate_ports(self._digest)

    def open(self, is_guarded: bool = True) -> TCPStore:
        """A guarded store admits only the hosts of the next ucc_safe job, once that starts."""
        addresses = self._resolve()
        if self._location.serves:
            return self._serve(addresses, is_guarded)
        return self._connect(addresses)

    def _serve(self, addresses: list[str], is_guarded: bool) -> TCPStore:
        host = self._location.host
        address = own_address(host, addresses)
        if not address:
            self._warn(
                f"the store listens on all addresses, because {host} ({', '.join(addresses)}) is "
                "not one address at which others can reach this host: set MASTER_ADDR to one"
            )
        port, descriptor = listen_for_store(address, self._location.port)
        with suppress(ImportError):  # Then no job can start, but the doctor needs the store.
            _native.load().open_store(port, descriptor, is_guarded)
        store = TCPStore(
            address or LOOPBACK,
            port,
            is_master=True,
            timeout=self._timeout,
            multi_tenant=True,
            master_listen_fd=descriptor,
        )
        if not self._location.port:  # Otherwise the group's bootstrap waits for the ranks.
            self._announce(store, address)
        return store

    def _announce(self, store: TCPStore, address: str) -> None:
        def who_is_missing() -> str:
            others = set(range(self._launch.world_size)) - {self._launch.rank}
            missing = name_ranks(rank for rank in others if not store.check([f"{_ARRIVED}/{rank}"]))
            return f"{missing} did not reach ucc_safe.init() or cannot reach {self._location.host}"

        listener = next(filter(None, (listen(address, port) for port in self._ports)), None)
        if not listener:
            raise DistStoreError(f"ports {self._ports} are all in use: set MASTER_PORT")
        with listener:
            listener.settimeout(_POLL_SECONDS)
            for _ in self._attempts(who_is_missing):
                if store.add(_ARRIVED, 0) >= self._launch.world_size - 1:
                    return
                with suppress(TimeoutError, ConnectionError), listener.accept()[0] as client:
                    client.sendall(_ANNOUNCEMENT.pack(self._digest, store.port))

    def _connect(self, addresses: list[str]) -> TCPStore:
        # TCPStore would wait by itself, but it ignores Ctrl-C, and its timeout too if the port
        # accepts a connection and then stays silent.
        problem = (
            f"the job's first process did not answer on {self._location.host} "
            f"({', '.join(addresses)}), ports {self._ports}: it did not reach ucc_safe.init(), or "
            "MASTER_ADDR and MASTER_PORT must name an address and a port that this host can reach"
        )
        endpoints = list(itertools.product(self._ports, addresses))
        for attempt in self._attempts(lambda: problem):
            sweep, index = divmod(attempt, len(endpoints))
            if not index:
                time.sleep(min(sweep, 10) * _POLL_SECONDS)
            port, address = endpoints[index]
            if store_port := self._ask(address, port):
                break
        arrival = call_on_thread(lambda: self._arrive(address, store_port))
        for _ in self._attempts(lambda: problem):
            if futures.wait([arrival], _ANSWER_SECONDS).done:
                break
        return arrival.result()

    def _arrive(self, address: str, port: int) -> TCPStore:
        store = TCPStore(address, port, timeout=self._timeout)
        # A rank that tries again after a failed init() must not count twice.
        if not self._location.port and store.add(f"{_ARRIVED}/{self._launch.rank}", 1) == 1:
            store.add(_ARRIVED, 1)
        return store

    def _ask(self, address: str, port: int) -> int:
        """Returns the store's port, or 0 if this job does not answer here."""
        try:
            with socket.create_connection((address, port), _ANSWER_SECONDS) as connection:
                if self._location.port:
                    return port
                digest, store_port = _ANNOUNCEMENT.unpack(connection.recv(_ANNOUNCEMENT.size))
        except (OSError, struct.error):
            return 0
        return int(store_port) if digest == self._digest else 0

    def _resolve(self) -> list[str]:
        host = self._location.host
        problem = (
            f"cannot resolve {host!r} on {socket.gethostname()}: "
            "set MASTER_ADDR to an address of rank 0's host"
        )
        for _ in self._attempts(lambda: problem):
            try:
                found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
                break
            except (socket.gaierror, UnicodeError) as error:
                # Kubernetes, which gives a port too, publishes a pod's name once the pod runs.
                if not self._location.port or isinstance(error, UnicodeError):
                    raise DistStoreError(problem) from error
                time.sleep(10 * _POLL_SECONDS)
        return list(dict.fromkeys(str(entry[4][0]) for entry in found))

    def _attempts(self, problem: Callable[[], str]) -> Iterator[int]:
        """Yields attempt numbers until the timeout, then raises. Warns once after a long wait."""
        limit, warned = self._timeout.total_seconds(), False
        for attempt in itertools.count():
            yield attempt
            waited = time.monotonic() - self._started
            if waited >= limit:
                raise DistStoreError(f"timed out after {limit:g} s: {problem()}")
            if waited > _WARNING_SECONDS and not warned:
                warned = True
                self._warn(f"still waiting to start after {waited:.0f} s: {problem()}")

    def _warn(self, message: str) -> None:
        print(f"[ucc_safe rank {self._launch.rank}] warning: {message}", file=sys.stderr)


def candidate_ports(digest: bytes) -> list[int]:
    numbers = struct.unpack_from(f"!{_CANDIDATES}I", digest)
    return [_PORTS[number % len(_PORTS)] for number in numbers]
