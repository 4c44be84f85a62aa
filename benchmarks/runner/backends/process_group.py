"""ucc_safe, Gloo and NCCL, through torch.distributed."""

import importlib
import os
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

from runner.backends.base import Backend, Call
from runner.cases import Case
from runner.world import World

# torch 2.13 renamed these and warns about the old names.
_ALLGATHER = "all_gather_single" if hasattr(dist, "all_gather_single") else "all_gather_into_tensor"
_REDUCE_SCATTER = (
    "reduce_scatter_single" if hasattr(dist, "reduce_scatter_single") else "reduce_scatter_tensor"
)


class ProcessGroup(Backend):
    """`name` is a backend, or ucc_safe with options, as in "ucc_safe:shm:unchecked"."""

    def __init__(self, world: World, name: str) -> None:
        self._world = world
        self._library, *options = name.split(":")
        if self._library == "ucc_safe":
            importlib.import_module("ucc_safe")
        settings = {}
        if "unchecked" in options:
            settings["UCC_SAFE_CHECKS"] = "0"
        if engines := [option for option in options if option != "unchecked"]:
            # Messages on a GPU are refused unless they have host memory to fall back on.
            behind = ["shm", "gloo"] if engines == ["nccl"] else []
            settings["UCC_SAFE_ENGINES"] = ",".join(engines + behind)
        with mock.patch.dict(os.environ, settings):
            dist.init_process_group(
                self._library,
                store=world.fresh_store(),
                rank=world.rank,
                world_size=world.size,
                timeout=world.timeout,
            )
        self._token = torch.zeros(1, device=world.device)
        # A GPU's route is settled by its first collective.
        self.barrier()

    def describe(self) -> str:
        if self._library != "ucc_safe":
            return f"torch's {self._library}"
        status = importlib.import_module("ucc_safe").status()
        engines = ", ".join(status["engines"].get(self._world.device.type, []))
        declined = [f"{engine} declined ({why})" for engine, why in status["declined"].items()]
        return "; ".join([f"route {engines}", *declined])

    def supports(self, case: Case) -> bool:
        if self._library != "gloo":
            return True
        if case.name == "sendrecv":
            return self._world.device.type == "cpu"
        return case.operator != "avg" or "float" in case.dtype

    def barrier(self) -> None:
        # Unlike dist.barrier(), this leaves no doubt about the device.
        dist.all_reduce(self._token)

    def bind(self, case: Case, source: Tensor, target: Tensor) -> Call:
        op = getattr(dist.ReduceOp, {"prod": "product"}.get(case.operator, case.operator).upper())
        is_root = self._world.rank == case.root
        match case.name:
            case "allreduce":
                return _after_copy(source, target, partial(dist.all_reduce, target, op))
            case "reduce":
                return _after_copy(source, target, partial(dist.reduce, target, case.root, op))
            case "broadcast":
                call = partial(dist.broadcast, target, case.root)
                return _after_copy(source, target, call) if is_root else call
            case "allgather":
                return partial(getattr(dist, _ALLGATHER), target, source)
            case "reduce_scatter":
                return partial(getattr(dist, _REDUCE_SCATTER), target, source, op)
            case "alltoall":
                return partial(dist.all_to_all_single, target, source)
            case "gather":
                pieces = list(target.chunk(case.ranks)) if is_root else None
                return partial(dist.gather, source, pieces, case.root)
            case "scatter":
                pieces = list(source.chunk(case.ranks)) if is_root else None
                return partial(dist.scatter, target, pieces, case.root)
            case "sendrecv":
                return self._bind_ring(source, target)
            case "barrier":
                return dist.barrier
        raise ValueError(f"no such collective: {case.name}")

    def _bind_ring(self, source: Tensor, target: Tensor) -> Call:
        following = (self._world.rank + 1) % self._world.size
        previous = (self._world.rank - 1) % self._world.size

        def separately() -> None:
            for work in (dist.irecv(target, previous), dist.isend(source, following)):
                assert work is not None
                work.wait()

        def batched() -> None:
            receive = dist.P2POp(dist.irecv, target, previous)
            for work in dist.batch_isend_irecv(
                [receive, dist.P2POp(dist.isend, source, following)]
            ):
                work.wait()

        # On one stream, a receive and a send that are not batched wait for each other.
        return batched if source.is_cuda else separately

    def close(self) -> None:
        self.barrier()
        dist.destroy_process_group()


def _after_copy(source: Tensor, target: Tensor, call: Call) -> Call:
    """torch has these calls only in place, so out of place they cost a copy more."""
    if source.data_ptr() == target.data_ptr():
        return call

    def copy_and_call() -> None:
        target.copy_(source)
        call()

    return copy_and_call
