"""Runs a task on ranks that Open MPI starts. Each of them runs this file."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import TypeVar

from torch._C._distributed_c10d import FileStore

from runner.ranks import Job, RunError

T = TypeVar("T")


def start(job: Job[T]) -> T:
    """Returns rank 0's result. mpirun ends all ranks if one dies."""
    mpirun = Path(shutil.which("mpirun") or "mpirun")
    command = [str(mpirun), "--oversubscribe", "-n", str(job.ranks)]
    command += [sys.executable, "-m", "runner.mpirun"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "job").write_bytes(pickle.dumps(job))
        run = subprocess.run(
            [*command, name],
            env=_environment(mpirun, job.limit),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=False,
        )
        if run.returncode != 0:
            raise RunError(f"mpirun exited with status {run.returncode}: {run.stderr.strip()}")
        result: T = pickle.loads((folder / "result").read_bytes())
    return result


def _environment(mpirun: Path, limit: float | None) -> dict[str, str]:
    defaults = {
        # Shared memory, and no network.
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
        # In a container the user is often root.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    if limit:
        defaults["MPIEXEC_TIMEOUT"] = str(round(limit))
    # mpi4py's wheels do not look beside mpirun for its library.
    library = mpirun.resolve().parents[1] / "lib" / "libmpi.so.40"
    if library.exists():
        defaults["MPI4PY_LIBMPI"] = str(library)
    paths = [str(Path(__file__).resolve().parents[1]), os.environ.get("PYTHONPATH")]
    return {**defaults, **os.environ, "PYTHONPATH": os.pathsep.join(filter(None, paths))}


def _rank_main(folder: Path) -> None:
    job = pickle.loads((folder / "job").read_bytes())
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    try:
        result = job.run_rank(FileStore(str(folder / "store"), job.ranks), rank, rank)
    except RunError as error:
        print(error, file=sys.stderr, flush=True)
        os._exit(1)  # MPI_Finalize would wait for the others
    if rank == 0:
        (folder / "result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    _rank_main(Path(sys.argv[1]))
