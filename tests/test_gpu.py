"""The whole hardware check: `pytest -m gpu`. It runs what one GPU allows, and more with two."""

import importlib.util
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from device.calls import every_collective
from ucc_safe import _native

pytestmark = pytest.mark.gpu

# Through NVML, since ranks that are forked after CUDA has started could not use it.
GPUS = max(torch.cuda._device_count_nvml(), 0) if torch.version.cuda else 0
one_gpu = pytest.mark.skipif(GPUS < 1, reason="there is no CUDA device")
two_gpus = pytest.mark.skipif(GPUS < 2, reason=f"it needs 2 CUDA devices, and there are {GPUS}")
CYCLES = 1_000_000_000  # about half a second

with_ucc = pytest.mark.skipif(
    bool(NO_UCC := _native.why_no_cuda_plugins()), reason=f"UCC: {NO_UCC}"
)

layouts = pytest.mark.parametrize(
    ("size", "gpus", "engine"),
    [
        pytest.param(1, 1, "local", marks=one_gpu, id="alone"),
        pytest.param(2, 1, "shm", marks=one_gpu, id="two ranks on one GPU"),
        pytest.param(2, 1, "ucc", marks=[one_gpu, with_ucc], id="UCC on one GPU"),
        pytest.param(2, 2, "ucc", marks=[two_gpus, with_ucc], id="UCC on two GPUs"),
        pytest.param(2, 2, "nccl", marks=two_gpus, id="NCCL on two GPUs"),
    ],
)


@pytest.fixture
def on_gpus(run):
    def on_gpus(body, size=2, gpus=2, engine="nccl", **options):
        def start(me):
            torch.cuda.set_device(me.rank % gpus)
            me.init(120, device_id=torch.device("cuda", me.rank % gpus))
            return body(me)

        engines = None if engine == "ucc" else "shm,nccl"
        return run(start, size, engine=engines, init=False, limit=200, **options)

    return on_gpus


def ones(count=1):
    return torch.ones(count, device="cuda")


@layouts
def test_every_call_gives_what_it_gives_on_the_cpu(on_gpus, size, gpus, engine):
    def body(me):
        for strided in [False, True]:
            wanted = every_collective(me, torch.clone, strided)
            torch.testing.assert_close(every_collective(me, torch.Tensor.cuda, strided), wanted)
        sparse = torch.eye(3, device="cuda").to_sparse()
        dist.all_reduce(sparse)
        assert sparse.to_dense().cpu().equal(size * torch.eye(3))
        assert ucc_safe.status()["engines"]["cuda"][0] == engine
        dist.destroy_process_group()
        return [index for index in range(GPUS) if torch._C._cuda_hasPrimaryContext(index)]

    assert on_gpus(body, size, gpus, engine).values == [[rank % gpus] for rank in range(size)]


@layouts
def test_calls_and_futures_are_ordered_on_streams(on_gpus, size, gpus, engine):
    def body(me):
        dist.all_reduce(ones())
        x = ones(1 << 24)
        torch.cuda._sleep(CYCLES)
        x.mul_(3)
        work = dist.all_reduce(x, async_op=True)
        assert not torch.cuda.current_stream().query()
        future = work.get_future().then(lambda done: done.value()[0] * 2)
        with torch.cuda.stream(torch.cuda.Stream()):
            work.wait()
            assert x.eq(3 * size).all()
        with torch.cuda.stream(torch.cuda.Stream()):
            assert future.wait().eq(6 * size).all()

    on_gpus(body, size, gpus, engine)


@layouts
def test_ddp_averages_gradients(on_gpus, size, gpus, engine):
    def body(me):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1).cuda())
        for _ in range(3):
            model.zero_grad()
            model(ones(4) * me.rank).backward()
            assert model.module.weight.grad.eq((size - 1) / 2).all()

    on_gpus(body, size, gpus, engine)


@pytest.mark.parametrize("size", [pytest.param(1, marks=one_gpu), pytest.param(2, marks=two_gpus)])
def test_graph_capture(on_gpus, size):
    def body(me):
        x, gathered = ones(), ones(size)
        dist.all_reduce(ones())
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            dist.all_reduce(x)
            dist.all_gather_into_tensor(gathered, x.mul_(3))
        for _ in range(2):
            graph.replay()
        assert gathered.eq(9 * size**2).all()

    on_gpus(body, size, size)


@two_gpus
def test_mismatch_leaves_the_gpu_free(on_gpus):
    def body(me):
        dist.all_reduce(ones())
        with pytest.raises(ucc_safe.MismatchError):
            dist.all_reduce(ones(1 + me.rank))
        torch.cuda.synchronize()

    on_gpus(body)


@two_gpus
def test_messages_take_nccl_in_any_order(on_gpus):
    def body(me):
        dist.all_reduce(ones())
        dist.barrier()
        x, y = ones(1 << 24) * me.rank, ones(1 << 24)
        for work in [dist.isend(x, 1 - me.rank, tag=7), dist.irecv(y, tag=7)]:
            work.wait()
        assert y.eq(1 - me.rank).all() and ucc_safe.status()["calls"]["nccl"] == 3

    on_gpus(body)


@two_gpus
def test_lost_rank_aborts_nccl(on_gpus):
    def body(me):
        x = ones(1 << 20)
        dist.all_reduce(x)
        torch.cuda.synchronize()
        torch.cuda._sleep(20 * CYCLES * me.rank)
        dist.all_reduce(x)
        me.meet()
        if me.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        torch.cuda.synchronize()
        with pytest.raises(ucc_safe.PeerError, match="rank 1"):
            dist.all_reduce(x)

    on_gpus(body, dies=[1])


@two_gpus
def test_a_group_of_nccl_beside_ours(on_gpus):
    def body(me):
        x = ones()
        dist.all_reduce(x)
        dist.all_reduce(x, group=dist.new_group(backend="nccl"))
        assert x.item() == 4 and "TORCH_NCCL_BLOCKING_WAIT" not in os.environ

    on_gpus(body)


@one_gpu
@pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="CuPy is not installed")
def test_cupy_example():
    example = Path(__file__).parent.parent / "examples" / "cupy_allreduce.py"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--local-addr", "127.0.0.1"]
    command = [*torchrun, "--standalone", "--nproc-per-node", "2", example]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("[0.0, 3.0, 6.0, 9.0]") == 2
