"""Listens only where the other ranks will connect."""

import errno
import ipaddress
import re
import socket


def own_address(host: str, addresses: list[str]) -> str:
    """Returns the address of this host that others will find for `host`, or "" if in doubt."""
    found = [ipaddress.ip_address(address) for address in addresses if _is_own(address)]
    is_name = not re.fullmatch(r"[0-9.]+|.*:.*", host)
    if is_name and host.partition(".")[0] != "localhost":
        # A host often resolves its own name to 127.0.1.1, which others do not.
        found = [one for one in found if not one.is_loopback]
    found = [one for one in found if one.version == 4] or found
    return str(found[0]) if len(found) == 1 else ""


def listen(address: str, port: int) -> socket.socket | None:
    """Returns None if the port is taken. An empty address stands for all."""
    dual = address in ("", "::") and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in address else socket.AF_INET
    try:
        return socket.create_server(
            (address, port), family=family, backlog=socket.SOMAXCONN, dualstack_ipv6=dual
        )
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return None


def listen_for_store(address: str, port: int) -> tuple[int, int | None]:
    """Returns the `port` and `master_listen_fd` for a TCPStore that listens only on `address`.

    There is no descriptor if the port is taken. torch then shares this process's store, or raises.
    """
    listener = listen(address, port)
    return (listener.getsockname()[1], listener.detach()) if listener else (port, None)


def _is_own(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
            probe.bind((address, 0))
    except OSError:
        return False
    return True
