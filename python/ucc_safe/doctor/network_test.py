"""Measures TCP between hosts, only on addresses that the job's ranks published.

A client sends the server's token, and gets it back reversed. It then sends messages of zeros, one
at a time. Each ends in a one, which the server sends back.
"""

import contextlib
import hmac
import ipaddress
import secrets
import socket
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from .child import Deadline
from .report import Json

_ALL_PAIRS_UP_TO = 8
_CONNECT_SECONDS = 1.5  # Enough for one lost SYN.
_IDLE_SECONDS = 10.0
_SECONDS_PER_PATH = 0.2
_PINGS = 50
_TOKEN_BYTES = 16
_END = b"\x01"
_SMALLEST, _LARGEST = 1 << 14, 1 << 24


def targets_of(leader: int, leaders: list[int]) -> list[int]:
    """Returns all other hosts of a small job, and O(log n) of a large one."""
    count, own = len(leaders), leaders.index(leader)
    strides = [n for n in range(1, count) if count <= _ALL_PAIRS_UP_TO or n.bit_count() == 1]
    return [leaders[(own + stride) % count] for stride in strides]


def listen(interfaces: list[Json]) -> list[Json]:
    """Serves probes on each interface until the process ends, and returns the endpoints."""
    token = secrets.token_bytes(_TOKEN_BYTES)
    endpoints = []
    for one in (one for one in interfaces if not one["loopback"]):
        endpoint = {"interface": one["name"], "address": one["address"], "token": token.hex()}
        try:
            listener = socket.create_server((one["address"], 0), family=_family(one["address"]))
        except OSError as error:
            endpoint["error"] = f"cannot listen there: {error.strerror}"
        else:
            endpoint["port"] = listener.getsockname()[1]
            threading.Thread(target=_accept, args=(listener, token), daemon=True).start()
        endpoints.append(endpoint)
    return endpoints


def probe(
    rank: int, endpoints: dict[int, list[Json]], own_addresses: set[str], deadline: Deadline
) -> list[Json]:
    """Connects to all endpoints at once, then measures one at a time. Returns report paths."""

    def connect(peer: int, endpoint: Json) -> tuple[Json, socket.socket | None]:
        path = {"from": rank, "to": peer} | {key: endpoint[key] for key in ("interface", "address")}
        path |= {"error": endpoint.get("error"), "round_trip_us": None, "gbps": None}
        if not path["error"] and endpoint["address"] in own_addresses:
            path["error"] = "both hosts have this address"
        try:
            return path, None if path["error"] else _connect(endpoint)
        except OSError as error:
            return path | {"error": _describe(error)}, None

    with ThreadPoolExecutor(64) as pool:
        futures = [pool.submit(connect, peer, one) for peer in endpoints for one in endpoints[peer]]
    attempts = [future.result() for future in futures]
    connected = [(path, connection) for path, connection in attempts if connection]
    for done, (path, connection) in enumerate(connected):
        time_slice = deadline.share(1 / (len(connected) - done), _SECONDS_PER_PATH)
        try:
            with connection:
                path |= _measure(connection, time_slice)
        except OSError as error:
            path["error"] = f"it connects, but data does not pass ({_describe(error)})"
    return [path for path, _ in attempts]


def _family(address: str) -> socket.AddressFamily:
    """Raises ValueError for a host name, so that no probe depends on DNS."""
    return socket.AF_INET6 if ipaddress.ip_address(address).version == 6 else socket.AF_INET


def _accept(listener: socket.socket, token: bytes) -> None:
    while True:
        threading.Thread(target=_serve, args=(listener.accept()[0], token), daemon=True).start()


def _serve(client: socket.socket, token: bytes) -> None:
    with client, contextlib.suppress(OSError):
        _configure(client, _IDLE_SECONDS)
        if not hmac.compare_digest(_receive(client, len(token)), token):
            return
        client.sendall(token[::-1])
        sink = bytearray(1 << 20)
        while count := client.recv_into(sink):
            if sink.endswith(_END, 0, count):
                client.sendall(_END)


def _connect(endpoint: Json) -> socket.socket:
    token = bytes.fromhex(endpoint["token"])
    with socket.socket(_family(endpoint["address"])) as connection:
        _configure(connection, _CONNECT_SECONDS)
        connection.connect((endpoint["address"], endpoint["port"]))
        connection.sendall(token)
        if _receive(connection, len(token)) != token[::-1]:
            raise ConnectionError("a stranger answered")
        return connection.dup()


def _measure(connection: socket.socket, deadline: Deadline) -> Json:
    ping_deadline = deadline.share(0.25)
    pings = [_time_message(connection, 0)]
    while len(pings) < _PINGS and not ping_deadline.passed():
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
    message = bytes(size) + _END
    started = time.perf_counter()
    connection.sendall(message)
    _receive(connection, len(_END))
    return time.perf_counter() - started


def _configure(connection: socket.socket, timeout: float) -> None:
    connection.settimeout(timeout)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _receive(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (part := connection.recv(size - len(data))):
            raise ConnectionError("the other end closed the connection")
        data += part
    return data


def _describe(error: OSError) -> str:
    if isinstance(error, TimeoutError):
        return "no answer"
    return (error.strerror or str(error)).lower()
