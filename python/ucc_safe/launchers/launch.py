"""Reads the rank and world size from the variables that launchers set."""

import os
from dataclasses import dataclass

LOOPBACK = "127.0.0.1"
_MAX_RANKS = 2**31 - 1
# Slurm numbers its batch, extern and interactive steps from here up. They run a single process.
_FIRST_SPECIAL_STEP = 0xFFFFFFF0


@dataclass(frozen=True)
class Launch:
    """How this process was launched."""

    rank: int
    world_size: int
    local_rank: int
    launcher: str  # "torchrun", "env", "openmpi", "mpich", "slurm" or "none"


@dataclass(frozen=True)
class StoreLocation:
    """Where the ranks of one job look for their store."""

    host: str
    job: str  # The same on all ranks, and unique among running jobs.
    serves: bool  # True in the one process that hosts the store.


def detect() -> Launch:
    """Finds the innermost launcher. Reads the environment and does nothing else."""
    env = os.environ
    # Outer launchers' variables are inherited, so those that can run inside others come first.
    if env.get("RANK") and env.get("WORLD_SIZE"):
        launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "env"
        return _read(launcher, "RANK", "WORLD_SIZE", "LOCAL_RANK")
    if "OMPI_COMM_WORLD_RANK" in env:
        return _read(
            "openmpi", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"
        )
    if "MPI_LOCALRANKID" in env:  # Not PMI_RANK, which `srun --mpi=pmi2` sets too.
        return _read("mpich", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID")
    # SLURM_PROCID and SLURM_NTASKS are set in a batch script too, which is a single process.
    if "SLURM_STEP_NUM_TASKS" in env and integer("SLURM_STEP_ID", 0, 2**32) < _FIRST_SPECIAL_STEP:
        return _read("slurm", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID")
    return Launch(rank=0, world_size=1, local_rank=0, launcher="none")


def _read(launcher: str, rank_name: str, size_name: str, local_name: str) -> Launch:
    size = integer(size_name, 1)
    rank = integer(rank_name, 0, size - 1)
    local_rank = integer(local_name, 0) if os.environ.get(local_name) else 0
    return Launch(rank, size, local_rank, launcher)


def text(name: str) -> str:
    """Returns a variable that the launcher should have set."""
    if value := os.environ.get(name):
        return value
    raise ValueError(
        f"the launcher did not set {name}: set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT"
    )


def integer(name: str, lowest: int, highest: int = _MAX_RANKS) -> int:
    value = text(name).strip()
    if value.isdecimal() and len(value) <= 10 and lowest <= int(value) <= highest:
        return int(value)
    raise ValueError(f"{name} is {value!r}, but must be a number from {lowest} to {highest}")
