"""Open MPI through mpi4py, on ranks that mpirun started."""

import importlib
from functools import partial

from torch import Tensor

from runner.backends.base import Backend, Call
from runner.cases import Case
from runner.world import World


class OpenMpi(Backend):
    def __init__(self, world: World) -> None:
        self._world = world
        self._mpi = importlib.import_module("mpi4py.MPI")
        self._comm = self._mpi.COMM_WORLD
        if self._comm.size != world.size:
            raise RuntimeError("mpi4py and mpirun belong to different MPI libraries")

    def describe(self) -> str:
        return f"{self._mpi.Get_library_version().partition(',')[0]} through mpi4py"

    def supports(self, case: Case) -> bool:
        return case.dtype == "float32" and case.operator == "sum"

    def barrier(self) -> None:
        self._comm.Barrier()

    def bind(self, case: Case, source: Tensor, target: Tensor) -> Call:
        mpi, comm, rank = self._mpi, self._comm, self._world.rank
        send, receive = [source.numpy(), mpi.FLOAT], [target.numpy(), mpi.FLOAT]
        own = mpi.IN_PLACE if source.data_ptr() == target.data_ptr() else send
        match case.name:
            case "allreduce":
                return partial(comm.Allreduce, own, receive, mpi.SUM)
            case "reduce":
                buffers = (own, receive) if rank == case.root else (send, None)
                return partial(comm.Reduce, *buffers, mpi.SUM, case.root)
            case "broadcast":
                return partial(comm.Bcast, receive, case.root)
            case "allgather":
                return partial(comm.Allgather, send, receive)
            case "reduce_scatter":
                return partial(comm.Reduce_scatter_block, send, receive, mpi.SUM)
            case "alltoall":
                return partial(comm.Alltoall, send, receive)
            case "gather":
                return partial(comm.Gather, send, receive, case.root)
            case "scatter":
                return partial(comm.Scatter, send, receive, case.root)
            case "sendrecv":
                following, previous = (rank + 1) % case.ranks, (rank - 1) % case.ranks
                return partial(comm.Sendrecv, send, following, 0, receive, previous, 0)
            case "barrier":
                return partial(comm.Barrier)
        raise ValueError(f"no such collective: {case.name}")
