"""Decides where the ranks of a job meet, and which of them hosts the store."""

import os
from dataclasses import dataclass

from . import openmpi, pals, pmi, slurm
from .launch import Launch, integer, text

LOOPBACK = "127.0.0.1"
_MPIRUN_ADDRESS = "OMPI_MCA_orte_hnp_uri"
_LOCAL_SIZE = {
    "torchrun": "LOCAL_WORLD_SIZE",
    "env": "LOCAL_WORLD_SIZE",
    "openmpi": "OMPI_COMM_WORLD_LOCAL_SIZE",
    "mpich": "MPI_LOCALNRANKS",
    "pals": "PALS_LOCAL_SIZE",
}
_NODE_COUNT = {"slurm": "SLURM_STEP_NUM_NODES", "flux": "FLUX_JOB_NNODES"}


@dataclass(frozen=True)
class StoreLocation:
    host: str
    serves: bool  # True in the one process that hosts the store.
    port: int = 0  # 0 for any free one, which the ranks then find by the job's name.
    job: str = ""


def locate_store(launch: Launch, rank: int, timeout: float) -> StoreLocation:
    """`rank` is the one that the user chose, which need not be the launcher's."""
    env = os.environ
    prefix = "PET_" if launch.launcher == "kubeflow" else ""
    host = env.get("MASTER_ADDR") or env.get(f"{prefix}MASTER_ADDR")
    port_name = "MASTER_PORT" if env.get("MASTER_PORT") else f"{prefix}MASTER_PORT"
    port = integer(port_name, 1, 65535) if env.get(port_name) else 0
    if host and port and env.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        return StoreLocation(host, serves=False, port=port)
    if _is_on_one_host(launch):
        host = LOOPBACK
    if host and port:
        return StoreLocation(host, rank == 0, port)
    job = "" if port else _job_name(launch, timeout)
    if not host and launch.launcher == "slurm":
        # With --distribution=arbitrary, rank 0 need not be on the first node.
        host = slurm.first_node(text("SLURM_STEP_NODELIST"))
        return StoreLocation(host, slurm.is_first_task_on(host), port, job)
    return StoreLocation(host or _host_of_rank_zero(launch, timeout), launch.rank == 0, port, job)


def _is_on_one_host(launch: Launch) -> bool:
    if launch.launcher in _NODE_COUNT:
        return os.environ.get(_NODE_COUNT[launch.launcher]) == "1"
    return os.environ.get(_LOCAL_SIZE.get(launch.launcher, "")) == str(launch.world_size)


def _job_name(launch: Launch, timeout: float) -> str:
    """Returns what is the same on all ranks, and unique among running jobs."""
    match launch.launcher:
        case "openmpi":  # Version 4's namespace has only 16 unique bits, so add mpirun's address.
            return f"openmpi {text('PMIX_NAMESPACE')} {os.environ.get(_MPIRUN_ADDRESS)}"
        case "mpich":
            return f"mpich {pmi.job_name(timeout)}"
        case "flux":  # An id is unique only in its instance, whose URI differs between hosts.
            instance = "FLUX_URI" if _is_on_one_host(launch) else "FLUX_JOB_ID_PATH"
            return f"flux {text('FLUX_JOB_ID')} {os.environ.get(instance)}"
        case "slurm":
            return f"slurm {text('SLURM_JOB_ID')}.{text('SLURM_STEP_ID')}"
        case "pals":
            return f"pals {text('PALS_APID')}"
    raise _nowhere_to_meet(launch)


def _host_of_rank_zero(launch: Launch, timeout: float) -> str:
    match launch.launcher:
        case "openmpi":
            return openmpi.host_of_rank_zero(timeout)
        case "mpich" | "flux":
            return pmi.host_of_rank_zero(timeout)
        case "pals":
            return pals.host_of_rank_zero()
    raise _nowhere_to_meet(launch)


def _nowhere_to_meet(launch: Launch) -> ValueError:
    return ValueError(
        f"cannot tell where {launch.world_size} ranks should meet: set MASTER_ADDR and "
        "MASTER_PORT to rank 0's host and a free port there, or pass init_method or store"
    )
