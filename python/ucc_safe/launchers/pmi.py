"""Asks MPICH's mpirun (Hydra) or Flux about the job, over the PMI-1 wire protocol.

We never send `init`. Both answer without it, and an MPI library in this process can still send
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

_MAX_REPLY = 4096
_MAX_POLL_SECONDS = 3600
_FINALIZE_SECONDS = 2
_KEY = "ucc_safe_host"
_hosts: dict[str, str] = {}  # By job: PMI allows a key to be put only once.


def job_name(timeout: float) -> str:
    return _ask("get_my_kvsname", timeout, "kvsname")


def host_of_rank_zero(timeout: float) -> str:
    job = job_name(timeout)
    if job not in _hosts:
        if os.environ.get("PMI_RANK") == "0":
            # PMI_HOSTNAME is the name by which Hydra reached this host.
            name = os.environ.get("PMI_HOSTNAME", "localhost")
            name = socket.gethostname() if name == "localhost" else name
            _ask(f"put kvsname={job} key={_KEY} value={name}", timeout)
        _ask("barrier_in", timeout)
        _hosts[job] = _ask(f"get kvsname={job} key={_KEY}", timeout, "value")
    return _hosts[job]


@functools.cache
def finalize_at_exit() -> None:
    """If a rank used PMI and exits without `finalize`, Hydra silently kills the others."""
    atexit.register(_finalize, os.getpid())


def _finalize(pid: int) -> None:
    with contextlib.suppress(OSError, ValueError):
        if pid == os.getpid() and not _mpi_has_started():
            _exchange("finalize", _FINALIZE_SECONDS)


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


def _ask(command: str, timeout: float, field: str = "cmd") -> str:
    """Returns one field of the reply."""
    finalize_at_exit()
    try:
        return _exchange(command, timeout)[field]
    except (OSError, KeyError, ValueError) as error:
        raise ValueError(
            f"cannot ask the launcher where the ranks should meet ({error}): set MASTER_ADDR and "
            "MASTER_PORT to rank 0's host and a free port there"
        ) from error


def _exchange(command: str, timeout: float) -> dict[str, str]:
    deadline = time.monotonic() + timeout
    if "PMI_FD" not in os.environ:
        raise OSError("PMI_FD is not set")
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
