"""Under srun, the store is on the step's first node."""

import re

from .launch import LOOPBACK, StoreLocation, integer, text

_LETTER = r"[A-Za-z0-9_.-]"
_RANGE = r"[0-9]+(?:-[0-9]+)?"
_FIRST_ENTRY = re.compile(rf"((?:{_LETTER}|\[{_RANGE}(?:,{_RANGE})*\])+)(?:,|\Z)")


def store_location(host: str | None, timeout: float) -> StoreLocation:
    job = f"slurm {text('SLURM_JOB_ID')}.{text('SLURM_STEP_ID')}"
    if host:
        return StoreLocation(host, job, serves=integer("SLURM_PROCID", 0) == 0)
    one_node = integer("SLURM_STEP_NUM_NODES", 1) == 1
    host = LOOPBACK if one_node else first_node(text("SLURM_STEP_NODELIST"))
    # With --distribution=arbitrary, rank 0 need not be on the first node.
    serves = integer("SLURM_NODEID", 0) == 0 and integer("SLURM_LOCALID", 0) == 0
    return StoreLocation(host, job, serves)


def first_node(node_list: str) -> str:
    """Returns "rack1-gpu07" for "rack[1-2]-gpu[07-09,12],login", without expanding the rest."""
    entry = _FIRST_ENTRY.match(node_list)
    if entry is None:
        raise ValueError(
            f"cannot read the Slurm node list {node_list[:200]!r}: set MASTER_ADDR to rank 0's host"
        )
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", entry[1])
