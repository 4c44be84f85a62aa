"""NCCL through CuPy's thin wrapper, with nothing of torch.distributed in between."""

import importlib
from functools import partial

import torch
from torch import Tensor

from runner.backends.base import Backend, Call
from runner.cases import Case
from runner.world import World


class RawNccl(Backend):
    def __init__(self, world: World) -> None:
        self._world = world
        self._nccl = nccl = importlib.import_module("cupy.cuda.nccl")
        if not nccl.available:
            raise RuntimeError("CuPy cannot load NCCL")
        # Bytes since CuPy 14, a tuple of numbers before.
        unique_id = nccl.get_unique_id()
        unique_id = type(unique_id)(world.gather(list(unique_id))[0])
        self._comm = nccl.NcclCommunicator(world.size, unique_id, world.rank)
        self._stream = torch.cuda.current_stream().cuda_stream
        self._token = torch.zeros(1, device=world.device)
        self._barrier = self.bind(Case("allreduce", world.size, 1), self._token, self._token)

    def describe(self) -> str:
        return f"NCCL {self._nccl.get_version()} through CuPy"

    def supports(self, case: Case) -> bool:
        return all(hasattr(self._nccl, name) for name in _constants(case))

    def barrier(self) -> None:
        self._barrier()

    def bind(self, case: Case, source: Tensor, target: Tensor) -> Call:
        comm, stream, rank = self._comm, self._stream, self._world.rank
        dtype, op = (getattr(self._nccl, name) for name in _constants(case))
        buffers = (source.data_ptr(), target.data_ptr(), case.count, dtype)
        match case.name:
            case "allreduce":
                return partial(comm.allReduce, *buffers, op, stream)
            case "allgather":
                return partial(comm.allGather, *buffers, stream)
            case "reduce_scatter":
                return partial(comm.reduceScatter, *buffers, op, stream)
            case "broadcast":
                return partial(comm.broadcast, *buffers, case.root, stream)
            case "alltoall":
                sends = [piece.data_ptr() for piece in source.chunk(case.ranks)]
                receives = [piece.data_ptr() for piece in target.chunk(case.ranks)]
                transfers = dict(enumerate(sends)), dict(enumerate(receives))
                return partial(self._exchange, *transfers, case.count, dtype)
            case "sendrecv":
                send = {(rank + 1) % case.ranks: source.data_ptr()}
                receive = {(rank - 1) % case.ranks: target.data_ptr()}
                return partial(self._exchange, send, receive, case.count, dtype)
        raise ValueError(f"no raw NCCL benchmark of {case.name}")

    def _exchange(
        self, sends: dict[int, int], receives: dict[int, int], count: int, dtype: int
    ) -> None:
        """Both maps go from a peer to an address."""
        self._nccl.groupStart()
        for peer, address in sends.items():
            self._comm.send(address, count, dtype, peer, self._stream)
        for peer, address in receives.items():
            self._comm.recv(address, count, dtype, peer, self._stream)
        self._nccl.groupEnd()

    def close(self) -> None:
        self.barrier()
        torch.cuda.synchronize()
        self._comm.destroy()


def _constants(case: Case) -> tuple[str, str]:
    return f"NCCL_{case.dtype.upper()}", f"NCCL_{case.operator.upper()}"
