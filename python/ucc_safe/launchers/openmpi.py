"""Asks Open MPI's mpirun for rank 0's host, which its PMIx server knows."""

import functools
import subprocess
import sys
from pathlib import Path

_MAX_QUERY_SECONDS = 60


@functools.cache
def host_of_rank_zero(timeout: float) -> str:
    timeout = min(timeout, _MAX_QUERY_SECONDS)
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
