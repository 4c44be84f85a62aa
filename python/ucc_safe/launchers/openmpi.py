"""Under Open MPI's mpirun, the store is on rank 0's host, which PMIx knows."""

import functools
import os
import subprocess
import sys
from pathlib import Path

from .launch import LOOPBACK, StoreLocation, integer, text

_MAX_QUERY_SECONDS = 60
_MPIRUN_ADDRESS = "OMPI_MCA_orte_hnp_uri"


def store_location(host: str | None, timeout: float) -> StoreLocation:
    if not host:
        one_host = integer("OMPI_COMM_WORLD_LOCAL_SIZE", 1) == integer("OMPI_COMM_WORLD_SIZE", 1)
        host = LOOPBACK if one_host else _host_of_rank_zero(min(timeout, _MAX_QUERY_SECONDS))
    # Open MPI 4's namespace has only 16 unique bits, so mpirun's address is added.
    job = f"openmpi {text('PMIX_NAMESPACE')} {os.environ.get(_MPIRUN_ADDRESS)}"
    return StoreLocation(host, job, serves=integer("OMPI_COMM_WORLD_RANK", 0) == 0)


@functools.cache
def _host_of_rank_zero(timeout: float) -> str:
    # In a child, because libpmix changes the environment, starts threads, cannot be interrupted
    # and may clash with the copy that an MPI library in this process uses.
    command = [sys.executable, "-I", "-S", str(Path(__file__).with_name("pmix_query.py"))]
    try:
        query = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        reason = f"no answer in {timeout:g} s"
    else:
        if query.returncode == 0 and query.stdout.split():
            return query.stdout.split()[-1]
        reason = query.stderr.strip().rpartition("\n")[2] or f"exit status {query.returncode}"
    raise ValueError(
        f"cannot ask mpirun for rank 0's host ({reason}): "
        "name it with `mpirun -x MASTER_ADDR=<host>`"
    )
