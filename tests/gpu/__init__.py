"""The tests of CUDA tensors. They run on GPUs, or under tests/cudasim/run, and skip otherwise."""

import pytest
import torch
import torch.distributed as dist

import cudasim

# Through NVML, since ranks that are forked after CUDA has started could not use it.
GPUS = max(torch.cuda._device_count_nvml(), 0) if torch.version.cuda else 0

needs_gpu = [pytest.mark.gpu, pytest.mark.skipif(GPUS < 1, reason="there is no CUDA device")]
simulated = pytest.mark.skipif(not cudasim.LOADED, reason="it observes or steers the simulation")
on_hardware = pytest.mark.skipif(cudasim.LOADED, reason="the simulation cannot run its kernels")

HOST_MEMORY = {"UCC_SAFE_ENGINES": "shm,gloo"}
KEEP_GPU = {"UCC_SAFE_KEEP_GPU": "1"}
LARGE = 1 << 20  # elements of a message that NCCL cannot send before it is received


def data(rank, count=8):
    return torch.arange(count) % 251 + 1000.0 * (rank + 1)


def own(count=8):
    return data(dist.get_rank(), count).cuda()


def blank(count=8):
    return torch.full((count,), -1.0).cuda()


def total(count=8, group=None):
    ranks = dist.get_process_group_ranks(group or dist.group.WORLD)
    return sum(data(rank, count) for rank in ranks)


def expect(tensor, wanted):
    got = tensor.cpu()
    assert got.equal(wanted), f"{got} is not {wanted}"


def check_sum(group=None, count=8):
    dist.all_reduce(x := own(count), group=group)
    expect(x, total(count, group))


def keep_stream_busy(seconds):
    """A simulated cycle takes a nanosecond, and a real one about half that."""
    torch.cuda._sleep(int(seconds * (1e9 if cudasim.LOADED else 2e9)))


def exchange(count=8):
    """Passes a message round the ring, which connects each rank to the next."""
    rank, size = dist.get_rank(), dist.get_world_size()
    ahead, behind = (rank + 1) % size, (rank - 1) % size
    x = blank(count)
    ops = [dist.P2POp(dist.irecv, x, behind), dist.P2POp(dist.isend, own(count), ahead)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    expect(x, data(behind, count))


def backend(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cuda"))
