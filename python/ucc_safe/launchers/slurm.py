"""Reads what srun says about its step."""

import os
import re
from contextlib import suppress
from pathlib import Path

from .launch import integer

# The batch, extern and interactive steps have the last of 2**32 ids, which may be printed signed.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0
_BATCH_STEP = re.compile(rb"slurmstepd: \[\S+\.batch")
_LETTER = r"[A-Za-z0-9_.-]"
_RANGE = r"[0-9]+(?:-[0-9]+)?"
_FIRST_ENTRY = re.compile(rf"((?:{_LETTER}|\[{_RANGE}(?:,{_RANGE})*\])+)(?:,|\Z)")


def step_size() -> int:
    """Returns the number of tasks that srun started, or 0 if it did not start this one."""
    # SLURM_PROCID and SLURM_NTASKS are set in a batch script too, which is a single process.
    if "SLURM_STEP_NUM_TASKS" not in os.environ or _is_batch_script():
        return 0
    if integer("SLURM_STEP_ID", -16, 2**32 - 1) % 2**32 >= _FIRST_SPECIAL_STEP:
        return 0
    size = integer("SLURM_STEP_NUM_TASKS", 1)
    if size > 1 and _typed_into_a_shell():
        raise ValueError(
            f"this is a shell of `srun --pty` with {size} tasks, and the others will not run this "
            "script: start it with `srun --overlap`, or set RANK=0 and WORLD_SIZE=1 to run alone"
        )
    return size


def _is_batch_script() -> bool:
    """A script submitted by a task inherits the step's variables, so ask its parent's title."""
    with suppress(OSError):
        status = Path(f"/proc/{os.environ.get('SLURM_TASK_PID')}/stat").read_bytes()
        parent = int(status.rpartition(b")")[2].split()[1])
        return bool(_BATCH_STEP.match(Path(f"/proc/{parent}/cmdline").read_bytes()))
    return False


def _typed_into_a_shell() -> bool:
    if "SLURM_PTY_PORT" not in os.environ or integer("SLURM_PROCID", 0) != 0:
        return False
    task = os.environ.get("SLURM_TASK_PID")
    # A step started from such a shell inherits the variable, but its tasks read from a pipe.
    with suppress(OSError):
        if Path(f"/proc/{task}/fd/0").is_fifo():
            return False
    # An interactive shell gives each command its own process group. A script does not.
    return task not in (str(os.getpid()), str(os.getpgrp()))


def is_first_task_on(node: str) -> bool:
    if integer("SLURM_LOCALID", 0) != 0:
        return False
    # A heterogeneous step sorts its node list, but numbers the nodes by component.
    if name := os.environ.get("SLURMD_NODENAME"):
        return name == node
    return integer("SLURM_NODEID", 0) == 0


def first_node(node_list: str) -> str:
    """Returns "rack1-gpu07" for "rack[1-2]-gpu[07-09,12],login", without expanding the rest."""
    entry = _FIRST_ENTRY.match(node_list)
    if entry is None:
        raise ValueError(
            f"cannot read the Slurm node list {node_list[:200]!r}: set MASTER_ADDR to rank 0's host"
        )
    return re.sub(r"\[([0-9]+)[^\]]*\]", r"\1", entry[1])
