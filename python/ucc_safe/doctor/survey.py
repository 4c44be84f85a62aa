"""Measures TCP between hosts, on the addresses that the job's ranks published and no others.

A listener answers only a visitor that sends its token. After that it acknowledges each message,
which is a length and as many bytes.
"""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import secrets
import socket
import statistics
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from .child import Deadline
from .report import Json

_ALL_PAIRS_UP_TO = 8
_CONNECT_SECONDS = 1.5  # Enough for one lost SYN.
_IDLE_SECONDS = 10.0
_SECONDS_A_PATH = 0.2
_PINGS = 50
_TOKEN_BYTES = 16
_LENGTH = struct.Struct("!I")
_SMALLEST, _LARGEST = 1 << 14, 1 << 24


def targets_of(speaker: int, speakers: list[int]) -> list[int]:
    """Returns all other hosts of a small job, and O(log n) of a large one."""
    count, own = len(speakers), speakers.index(speaker)
    strides = [n for n in range(1, count) if count <= _ALL_PAIRS_UP_TO or n.bit_count() == 1]
    return [speakers[(own + stride) % count] for stride in strides]


def listen(interfaces: list[Json]) -> list[Json]:
    """Serves probes on each interface until the process ends, and returns what to publish."""
    token = secrets.token_bytes(_TOKEN_BYTES)
    doors = []
    for one in interfaces:
        if one["loopback"]:
            continue
        door = {"interface": one["name"], "address": one["address"], "token": token.hex()}
        try:
            listener = socket.create_server((one["address"], 0), family=_family(one["address"]))
        except OSError as error:
            doors.append(door | {"error": f"cannot listen there: {error.strerror}"})
        else:
            doors.append(door | {"port": listener.getsockname()[1]})
            threading.Thread(target=_accept, args=(listener, token), daemon=True).start()
    return doors


def probe(doors: list[Json], own_addresses: set[str], deadline: Deadline) -> list[Json]:
    """Knocks at all doors at once, then measures those that opened, one at a time."""
    with ThreadPoolExecutor(64) as pool:
        knocks = list(pool.map(lambda door: _knock(door, own_addresses), doors))
    waiting = sum(isinstance(knock, socket.socket) for knock in knocks)
    results = []
    for knock in knocks:
        result: Json = {"error": None, "round_trip_us": None, "gbps": None}
        if isinstance(knock, str):
            result["error"] = knock
        else:
            with knock:
                try:
                    result |= _measure(knock, deadline.share(1 / waiting, _SECONDS_A_PATH))
                except OSError as error:
                    result["error"] = f"it connects, but data does not pass ({_words(error)})"
            waiting -= 1
        results.append(result)
    return results


def _family(address: str) -> socket.AddressFamily:
    """Raises ValueError for a name: no probe depends on what a resolver says."""
    return socket.AF_INET6 if ipaddress.ip_address(address).version == 6 else socket.AF_INET


def _accept(listener: socket.socket, token: bytes) -> None:
    while True:
        visitor, _ = listener.accept()
        threading.Thread(target=_serve, args=(visitor, token), daemon=True).start()


def _serve(visitor: socket.socket, token: bytes) -> None:
    with visitor, contextlib.suppress(OSError):
        _tune(visitor, _IDLE_SECONDS)
        if not hmac.compare_digest(_receive(visitor, len(token)), token):
            return
        visitor.sendall(token[::-1])
        sink = bytearray(1 << 20)
        while True:
            (left,) = _LENGTH.unpack(_receive(visitor, _LENGTH.size))
            while left:
                if not (count := visitor.recv_into(sink, min(left, len(sink)))):
                    return
                left -= count
            visitor.sendall(b".")


def _knock(door: Json, own_addresses: set[str]) -> socket.socket | str:
    """Returns a connection, or why there is none."""
    if "error" in door:
        return str(door["error"])
    if door["address"] in own_addresses:
        return "both hosts have this address"
    token = bytes.fromhex(door["token"])
    with contextlib.ExitStack() as stack:
        try:
            connection = stack.enter_context(socket.socket(_family(door["address"])))
            _tune(connection, _CONNECT_SECONDS)
            connection.connect((door["address"], door["port"]))
            connection.sendall(token)
            if _receive(connection, len(token)) != token[::-1]:
                return "a stranger answered"
        except OSError as error:
            return _words(error)
        stack.pop_all()
    return connection


def _measure(connection: socket.socket, deadline: Deadline) -> Json:
    pinging = deadline.share(0.25)
    pings = [_time_message(connection, 0)]
    while len(pings) < _PINGS and not pinging.passed():
        pings.append(_time_message(connection, 0))
    size, rate = _SMALLEST, 0.0
    while not rate or not deadline.passed():
        rate = max(rate, size / _time_message(connection, size))
        size = min(2 * size, _LARGEST)
    return {
        "round_trip_us": round(statistics.median(pings) * 1e6, 1),
        "gbps": round(rate * 8 / 1e9, 4),
    }


def _time_message(connection: socket.socket, size: int) -> float:
    message = _LENGTH.pack(size) + bytes(size)
    started = time.perf_counter()
    connection.sendall(message)
    _receive(connection, 1)
    return time.perf_counter() - started


def _tune(connection: socket.socket, timeout: float) -> None:
    connection.settimeout(timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionError("the other end closed the connection")
        data += part
    return data


def _words(error: OSError) -> str:
    return (
        "no answer" if isinstance(error, TimeoutError) else (error.strerror or str(error)).lower()
    )
