"""Finds the launcher, and from it the rank and the world size."""

import os

from . import pals, slurm
from .launch import ALONE, SET_VARIABLES, Launch, integer

# Other launchers' variables for the rank and, if they have one, for the size.
_UNSUPPORTED = {
    "PMI_RANK": "PMI_SIZE",
    "MV2_COMM_WORLD_RANK": "MV2_COMM_WORLD_SIZE",
    "JSM_NAMESPACE_RANK": "JSM_NAMESPACE_SIZE",
    "PMIX_RANK": "",
    "ALPS_APP_PE": "",
}


def detect() -> Launch:
    """Finds the innermost launcher. Raises ValueError if its processes cannot form a job."""
    env = os.environ
    # Outer launchers' variables are inherited, so those that can run inside others come first.
    if env.get("RANK") and env.get("WORLD_SIZE"):
        launcher = "torchrun" if "TORCHELASTIC_RUN_ID" in env else "env"
        return _read(launcher, integer("WORLD_SIZE", 1), "RANK", "LOCAL_RANK")
    if "OMPI_COMM_WORLD_RANK" in env:
        size = integer("OMPI_COMM_WORLD_SIZE", 1)
        return _read("openmpi", size, "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
    if "MPI_LOCALRANKID" in env:  # Not PMI_RANK, which the launchers below set too.
        return _read("mpich", integer("PMI_SIZE", 1), "PMI_RANK", "MPI_LOCALRANKID")
    if "FLUX_TASK_RANK" in env:
        return _read("flux", integer("FLUX_JOB_SIZE", 1), "FLUX_TASK_RANK", "FLUX_TASK_LOCAL_ID")
    # On a Cray, srun sets PALS's variables too. But PALS may also run inside a step of one task.
    size = slurm.step_size()
    if size > 1 or (size == 1 and "PALS_RANKID" not in env):
        return _read("slurm", size, "SLURM_PROCID", "SLURM_LOCALID")
    if "PALS_RANKID" in env:
        return _read("pals", pals.world_size(), "PALS_RANKID", "PALS_LOCAL_RANKID")
    if env.get("PET_NNODES", "1") not in ("", "1", "1:1"):
        return _kubeflow()
    found = next((name for name in _UNSUPPORTED if name in env), None)
    if found and env.get(_UNSUPPORTED[found]) != "1":
        raise ValueError(f"{found} is set, but not by a known launcher: {SET_VARIABLES}")
    return ALONE


def _read(launcher: str, size: int, rank_name: str, local_name: str) -> Launch:
    local_rank = integer(local_name, 0) if os.environ.get(local_name) else 0
    return Launch(integer(rank_name, 0, size - 1), size, local_rank, launcher)


def _kubeflow() -> Launch:
    """Kubeflow sets torchrun's options. Without torchrun, each pod is one rank."""
    pods, per_pod = os.environ["PET_NNODES"], os.environ.get("PET_NPROC_PER_NODE", "1")
    elastic = ":" in pods or "PET_NODE_RANK" not in os.environ
    if elastic or (per_pod.isdecimal() and int(per_pod) > 1):
        raise ValueError(
            f"PET_NNODES is {pods!r} and PET_NPROC_PER_NODE is {per_pod!r}: start the script with "
            "torchrun, or give the job a fixed number of pods, each with a PET_NODE_RANK and "
            "one process"
        )
    return _read("kubeflow", integer("PET_NNODES", 1), "PET_NODE_RANK", "LOCAL_RANK")
