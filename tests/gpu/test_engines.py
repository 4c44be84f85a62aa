"""Which engine serves a GPU, and what programs ask of torch's NCCL backend."""

import ctypes
import importlib
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import cudasim
import ucc_safe
from gpu import GPUS, backend, check_sum, exchange, expect, needs_gpu, own, simulated, total
from ucc_safe import _delegates

pytestmark = needs_gpu

WITHOUT_UCC = {"UCC_SAFE_ENGINES": "shm,nccl"}


def engines():
    return ucc_safe.status()["engines"]["cuda"]


def own_gpu():
    return torch.device("cuda", torch.cuda.current_device())


def test_nccl_serves_by_default_and_ucc_is_not_loaded(on_gpus):
    def body(me):
        assert engines() == ["nccl", "shm"] and ucc_safe.status()["declined"] == {}
        assert "libucc.so" not in Path("/proc/self/maps").read_text()
        assert "TORCH_NCCL_BLOCKING_WAIT" not in os.environ

    on_gpus(body)


def share_gpu_0():
    os.environ.pop("NCCL_HOSTID", None)
    torch.cuda.set_device(0)


def lack_nccl():
    dist.is_nccl_available = lambda: False
    importlib.reload(_delegates)


@simulated
@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        (lack_nccl, "rank 1: this torch was built without NCCL"),
        (cudasim.fail_next_communicator, "rank 1: (NCCL error|Failed to initialize NCCL)"),
        (cudasim.corrupt_next_reduction, "rank 1: its test collective gave a wrong sum"),
        (share_gpu_0, "rank 1: it shares its device with rank 0"),
    ],
)
def test_one_rank_declines_and_all_go_through_host_memory(on_gpus, flaw, reason):
    def body(me):
        if me.rank == 1 or flaw is share_gpu_0:
            flaw()
        me.init()
        for _ in range(2):
            check_sum()
        exchange()
        assert engines() == ["shm"]
        assert re.match(reason, ucc_safe.status()["declined"]["nccl"])

    outputs = on_gpus(body, init=False, env=WITHOUT_UCC).outputs
    assert len(re.findall(reason, outputs[0])) == 1 and "ucc_safe" not in outputs[1]


@simulated
def test_slow_start_of_nccl_ends_in_a_timeout_and_never_in_host_memory(on_gpus):
    def body(me):
        cudasim.delay_next_communicator(60 * me.rank)
        with pytest.raises(ucc_safe.CollectiveTimeoutError, match="nccl has not started on"):
            check_sum()

    on_gpus(body, warm=False, timeout=2)


def test_only_named_engines_carry_tensors(on_gpus):
    def only_nccl(me):
        dist.barrier()
        exchange()
        assert engines() == ["nccl"]
        with pytest.raises(ValueError, match="no engine for CPU tensors"):
            dist.all_reduce(torch.ones(1))
        with pytest.raises(ValueError, match="must go through host memory"):
            dist.all_reduce(torch.tensor([1]).cuda(), dist.ReduceOp.BXOR)
        with pytest.raises(ValueError, match="must go through host memory"):
            dist.send(own(), 1 - me.rank, tag=1)
        check_sum()

    def nothing_left(me):
        share_gpu_0()
        with pytest.raises(ucc_safe.BootstrapError, match="names no other engine"):
            check_sum()

    on_gpus(only_nccl, engine="nccl")
    on_gpus(nothing_left, engine="nccl", warm=False)


@simulated
@pytest.mark.parametrize("high_priority", [False, True])
def test_options_reach_nccl(on_gpus, high_priority):
    def body(me):
        options, journal = dist.ProcessGroupNCCL.Options(high_priority), cudasim.Journal()
        options.config.max_ctas = 7
        me.init(pg_options=options)
        options.config.max_ctas = 9
        other = dist.new_group(pg_options=options)
        dist.all_reduce(own(), async_op=True).wait()
        assert (journal.nccl_launches()[-1]["priority"] < 0) == high_priority
        check_sum(other)
        assert [entry["max_ctas"] for entry in journal.entries("configuration")] == [7, 9]

    on_gpus(body, init=False)


def test_device_id_connects_every_group_at_once(on_gpus):
    def body(me):
        me.init(device_id=own_gpu())
        assert engines()[0] == "nccl"
        ours = [dist.new_group([0, 2]), dist.split_group(split_ranks=[[0, 2]])]
        plain = dist.new_group([0, 2], backend="nccl")
        if me.rank != 1:
            assert [ucc_safe.status(group)["engines"]["cuda"][0] for group in ours] == ["nccl"] * 2
            for group in [*ours, plain]:
                check_sum(group)
        check_sum()

    on_gpus(body, 3, init=False)


def test_a_group_that_replaces_gloo_stays_off_the_gpu(on_gpus):
    def body(me):
        me.init(device_id=own_gpu())
        dist.barrier(group := dist.new_group(backend="gloo"))
        assert list(ucc_safe.status(group)["engines"]) == ["cpu"]

    on_gpus(body, init=False, env={"UCC_SAFE_REPLACE": "gloo"})


@pytest.mark.parametrize("size", [1, 2])
def test_communicator_can_be_borrowed(on_gpus, size):
    def body(me):
        nccl = ctypes.CDLL(None if cudasim.LOADED else "libnccl.so.2")
        communicator, count = ctypes.c_void_p(backend()._comm_ptr()), ctypes.c_int()
        assert nccl.ncclCommCount(communicator, ctypes.byref(count)) == 0 and count.value == size
        check_sum()

    on_gpus(body, size, warm=False)


@pytest.mark.skipif(GPUS < 2, reason="NCCL's allocator needs multicast between GPUs")
def test_memory_pool_can_be_registered(on_gpus):
    def body(me):
        pool = torch.cuda.MemPool(backend().mem_allocator)
        with torch.cuda.use_mem_pool(pool):
            x = own()
        journal = cudasim.LOADED and cudasim.Journal()
        # torch 2.16 registers memory as it allocates it, but makes a window only for `symm`.
        backend().register_mem_pool(pool, symm=cudasim.LOADED)
        assert not journal or journal.entries("registration")
        dist.all_reduce(x)
        expect(x, total())
        backend().deregister_mem_pool(pool)
        with pytest.raises(RuntimeError, match="registered"):
            backend().deregister_mem_pool(pool)

    on_gpus(body)
