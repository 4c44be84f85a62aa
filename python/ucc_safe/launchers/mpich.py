"""Asks MPICH's mpirun (Hydra) where the store should be, over the PMI-1 wire protocol.

We never send `init`. Hydra answers without it, and an MPI library in this process can still send
its own, before or after our queries.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import re
import select
import socket
import stat
import time

from .launch import LOOPBACK, StoreLocation, integer

_MAX_REPLY = 4096
_MAX_POLL_SECONDS = 3600
_FINALIZE_SECONDS = 2
_KEY = "ucc_safe_host"
_hosts: dict[str, str] = {}  # By job: PMI allows a key to be put only once.


def store_location(host: str | None, timeout: float) -> StoreLocation:
    deadline = time.monotonic() + timeout
    finalize_at_exit()
    serves = integer("PMI_RANK", 0) == 0
    if not host and integer("MPI_LOCALNRANKS", 1) == integer("PMI_SIZE", 1):
        host = LOOPBACK
    try:
        job = _ask("get_my_kvsname", deadline)["kvsname"]
        if not host and job not in _hosts:
            _hosts[job] = _share_host(job, serves, deadline)
    except (OSError, KeyError, ValueError) as error:
        raise ValueError(
            f"cannot ask mpirun where the ranks should meet ({error}): set MASTER_ADDR and "
            "MASTER_PORT to rank 0's host and a free port there"
        ) from error
    return StoreLocation(host or _hosts[job], f"mpich {job}", serves)


@functools.cache
def finalize_at_exit() -> None:
    """If a rank used PMI and exits without `finalize`, Hydra silently kills the others."""
    atexit.register(_finalize, os.getpid())


def _finalize(pid: int) -> None:
    with contextlib.suppress(OSError, KeyError, ValueError):
        if pid == os.getpid() and not _mpi_has_started():
            _ask("finalize", time.monotonic() + _FINALIZE_SECONDS)


def _mpi_has_started() -> bool:
    """If it has, sending `finalize` is left to MPI_Finalize."""
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        libraries = set(re.findall(r"/.*/libmpi(?:ch)?\.so[.\d]*$", maps.read(), re.MULTILINE))
    for library in libraries:
        started = ctypes.c_int()
        ctypes.CDLL(library).MPI_Initialized(ctypes.byref(started))
        if started.value:
            return True
    return False


def _share_host(job: str, serves: bool, deadline: float) -> str:
    if serves:
        # PMI_HOSTNAME is the name by which mpirun reached this host.
        name = os.environ.get("PMI_HOSTNAME", "localhost")
        name = socket.gethostname() if name == "localhost" else name
        _ask(f"put kvsname={job} key={_KEY} value={name}", deadline)
    _ask("barrier_in", deadline)
    return _ask(f"get kvsname={job} key={_KEY}", deadline)["value"]


def _ask(command: str, deadline: float) -> dict[str, str]:
    descriptor = int(os.environ["PMI_FD"])
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):
        raise OSError("a wrapper closed PMI_FD")
    os.write(descriptor, f"cmd={command}\n".encode())
    poller = select.poll()  # A socket timeout would make the descriptor non-blocking for MPI too.
    poller.register(descriptor, select.POLLIN)
    reply = b""
    while not reply.endswith(b"\n"):
        remaining = deadline - time.monotonic()
        if remaining <= 0:
            raise TimeoutError("not every rank called ucc_safe.init() before the timeout")
        if poller.poll(1000 * min(remaining, _MAX_POLL_SECONDS)):
            chunk = os.read(descriptor, _MAX_REPLY - len(reply))
            if not chunk:
                raise OSError("its answer was cut off")
            reply += chunk
    fields = dict(field.partition("=")[::2] for field in reply.decode().split())
    if fields.get("rc", "0") != "0":
        raise OSError(f"it answered {reply.decode().strip()!r}")
    return fields
