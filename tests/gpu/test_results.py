"""CUDA tensors get the answers that CPU tensors get."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import cudasim
import ucc_safe
from device_programs import assert_same, every_collective, overlapping_coalesced_calls
from gpu import (
    GPUS,
    HOST_MEMORY,
    KEEP_GPU,
    backend,
    check_sum,
    needs_gpu,
    on_hardware,
    simulated,
)
from ucc_safe import _native

pytestmark = needs_gpu

with_ucc = pytest.mark.skipif(not _native.build_info()["ucc_version"], reason=_native.WITHOUT_UCC)
with_plugins = pytest.mark.skipif(bool(why := _native.why_no_cuda_plugins()), reason=f"UCC: {why}")

routes = pytest.mark.parametrize(
    ("size", "env", "engine"),
    [
        pytest.param(1, {}, "local", id="alone"),
        pytest.param(2, {}, "nccl", id="nccl on 2"),
        pytest.param(3, {}, "nccl", id="nccl on 3"),
        pytest.param(2, KEEP_GPU, "nccl", id="keeping the GPU"),
        pytest.param(2, {"UCC_SAFE_CHECKS": "0"}, "nccl", id="unchecked"),
        pytest.param(3, HOST_MEMORY, "shm", id="host memory"),
        pytest.param(2, {"UCC_SAFE_ENGINES": "nccl,gloo"}, "nccl", id="checked over gloo"),
        pytest.param(
            2, {"UCC_SAFE_ENGINES": "nccl,ucc"}, "nccl", marks=with_ucc, id="checked over ucc"
        ),
        pytest.param(
            2, {"UCC_SAFE_ENGINES": "shm,ucc"}, "ucc", marks=[on_hardware, with_plugins], id="ucc"
        ),
    ],
)


@routes
def test_every_call_gives_what_it_gives_on_the_cpu(on_gpus, size, env, engine):
    def body(me):
        # The second time, each kind of call is known, and takes the device gate.
        for strided in [False, True, False]:
            assert_same(every_collective, me, torch.Tensor.cuda, strided)
        assert_same(overlapping_coalesced_calls, me, torch.Tensor.cuda)
        assert ucc_safe.status()["engines"]["cuda"][0] == engine
        dist.destroy_process_group()
        return [index for index in range(GPUS) if torch._C._cuda_hasPrimaryContext(index)]

    outcome = on_gpus(body, size, env=env)
    assert outcome.values == [[rank % GPUS] for rank in range(size)]
    assert not any("ucc_safe" in output for output in outcome.outputs)


@pytest.mark.parametrize("size", [1, 2])
def test_sparse(on_gpus, size):
    def body(me):
        indices, values = torch.tensor([[me.rank + 1, 0]]).cuda(), torch.tensor([1.0, 2.0]).cuda()
        x = torch.sparse_coo_tensor(indices, values, [4], check_invariants=False)
        dist.all_reduce(x, async_op=True).wait()
        assert x._indices().tolist() == [list(range(size + 1))]
        assert x._values().tolist() == [2.0 * size] + [1.0] * size

    on_gpus(body, size)


def test_cpu_shards_are_gathered_beside_a_gpu(on_gpus):
    def body(me):
        from torch.distributed._shard import sharded_tensor
        from torch.distributed._shard.sharding_spec import ChunkShardingSpec

        sharded = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 4)
        sharded.gather(0, whole := torch.zeros(4, 4) if me.rank == 0 else None)
        assert whole is None or whole.eq(1).all()

    on_gpus(body)


def test_bad_arguments_leave_the_group_usable(on_gpus):
    def body(me):
        with pytest.raises(ValueError, match=r"one tensor is on cuda:\d and another on cpu"):
            backend().allreduce_coalesced([torch.ones(1).cuda(), torch.ones(1)])
        with pytest.raises(ValueError, match="is on meta"):
            backend().allreduce([torch.ones(1, device="meta")])
        check_sum()

    on_gpus(body)


@simulated
def test_results_need_no_kernel_that_the_simulation_skips(on_gpus):
    def body(me):
        journal = cudasim.Journal()
        every_collective(me, torch.Tensor.cuda, True)
        assert journal.skipped_kernels() == []

    on_gpus(body)


@on_hardware
@routes
def test_ddp_averages_gradients(on_gpus, size, env, engine):
    def body(me):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
        for _ in range(3):
            model.zero_grad()
            model(torch.ones(4, device="cuda") * me.rank).backward()
            assert model.module.weight.grad.allclose(torch.tensor((size - 1) / 2).cuda())

    on_gpus(body, size, env=env)


def torchrun(ranks, *script):
    command = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
    command += ["--standalone", "--nproc-per-node", str(ranks), *script]
    root = Path(__file__).parents[2]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.skipif(GPUS < 4, reason="it needs 4 CUDA devices")
def test_the_benchmark_goes_through_nccl_and_checks_its_results():
    output = torchrun(4, "benchmarks/allreduce.py", "--device", "cuda", "-e", "1M", "-f", "64")
    assert "route nccl" in " ".join(output.split()) and "FAILED" not in output


@on_hardware
@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is not installed")
def test_cupy_example():
    assert torchrun(2, "examples/cupy_allreduce.py").count("[0.0, 3.0, 6.0, 9.0]") == 2
