"""The libraries that are measured, by the names that --backends takes."""

import shutil
import subprocess
from collections.abc import Callable
from importlib.util import find_spec

import torch.distributed as dist

from runner.backends.base import Backend
from runner.backends.local_add import LocalAdd
from runner.backends.open_mpi import OpenMpi
from runner.backends.process_group import ProcessGroup
from runner.backends.raw_nccl import RawNccl
from runner.backends.ucxx_tags import UcxxTags
from runner.world import World

_OTHERS: dict[str, Callable[[World], Backend]] = {
    "mpi": OpenMpi,
    "ucxx": UcxxTags,
    "raw_nccl": RawNccl,
    "add": LocalAdd,
}
_MODULES = {"ucc_safe": "ucc_safe", "mpi": "mpi4py", "ucxx": "ucxx", "raw_nccl": "cupy"}


def open_backend(name: str, world: World) -> Backend:
    return _OTHERS[name](world) if name in _OTHERS else ProcessGroup(world, name)


def why_missing(name: str) -> str | None:
    """Why a backend cannot run here. Loads none of them: some bring a UCX of their own."""
    library = name.partition(":")[0]
    if library in _MODULES and find_spec(_MODULES[library]) is None:
        return f"{_MODULES[library]} is not installed"
    if library in ("gloo", "nccl") and not getattr(dist, f"is_{library}_available")():
        return f"this torch was built without {library}"
    if library == "mpi" and not _has_open_mpi():
        return "Open MPI's mpirun is not on PATH"
    return None


def _has_open_mpi() -> bool:
    mpirun = shutil.which("mpirun")
    if mpirun is None:
        return False
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True, check=False)
    return "open-mpi" in version.stdout
