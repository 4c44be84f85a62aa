"""What the tests of devices do on their ranks."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed import ReduceOp

import device
import ucc_safe

routes = pytest.mark.parametrize("route", ["staged", "nccl", "ucc"])


def up(values, dtype=None):
    return torch.as_tensor(values, dtype=dtype).to(device.NAME)


def down(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def warm_up(me, group=None):
    x = up([1.0])
    dist.all_reduce(x, group=group)
    assert down(x).item() == me.size


def engines():
    return ucc_safe.status()["engines"][device.NAME]


def every_collective(me, place, strided):
    """Returns all tensors that it has used, inputs included."""
    rank, size, last = me.rank, me.size, me.size - 1
    used = []

    def make(count, dtype=torch.float32):
        values = (torch.arange(2 * count) * (rank + 1) + len(used)) % 5
        used.append(place(values.to(dtype)))
        return used[-1][::2] if strided else used[-1][:count]

    def parts(counts):
        return [make(count) for count in counts]

    uneven = list(range(size))
    for op in [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]:
        for dtype in [torch.bfloat16, torch.int16, torch.int64, torch.bool]:
            dist.all_reduce(make(6, dtype), op)
    for op in [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR, ReduceOp.AVG]:
        dist.all_reduce(make(6, torch.int32), op)
    dist.all_reduce(make(6), ReduceOp.AVG)
    dist.all_reduce(make(0))
    dist.all_reduce(make(6, torch.complex64))
    premul = dist._make_nccl_premul_sum(rank + 0.5)
    dist.all_reduce(make(6), premul)
    dist.reduce(make(6), last, premul)
    dist.reduce_scatter_tensor(make(2), make(2 * size), premul)
    dist.reduce(make(6), last)
    dist.broadcast(make(1, torch.int16), last)
    dist.all_gather_into_tensor(make(3 * size), make(3))
    dist.all_gather(parts([3] * size), make(3))
    dist.all_gather(parts(uneven), make(rank))
    dist.reduce_scatter_tensor(make(3), make(3 * size))
    dist.reduce_scatter(make(rank), parts(uneven))
    dist.gather(make(3), parts([3] * size) if rank == last else None, last)
    dist.scatter(make(3), parts([3] * size) if rank == last else None, last)
    dist.all_to_all_single(make(2 * size), make(2 * size))
    dist.all_to_all_single(make(rank * size), make(sum(uneven)), [rank] * size, uneven)
    dist.all_to_all(parts([rank] * size), parts(uneven))
    with dist._coalescing_manager():
        dist.all_reduce(make(2))
        dist.all_reduce(make(3))

    # Inputs that overlap outputs: at this rank's own place, and elsewhere.
    for at in [rank, 0]:
        whole = make(2 * size)
        dist.all_gather_into_tensor(whole, whole[2 * at : 2 * at + 2])
        whole = make(2 * size)
        dist.reduce_scatter_tensor(whole[2 * at : 2 * at + 2], whole)
    whole = make(2 * size)
    dist.all_to_all_single(whole, whole)

    ahead, behind = (rank + 1) % size, (rank - 1) % size
    if size > 1:
        ring = [dist.P2POp(dist.isend, make(4), ahead), dist.P2POp(dist.irecv, make(4), behind)]
        for work in dist.batch_isend_irecv(ring):
            work.wait()
    dist.barrier()
    return [down(tensor) for tensor in used]
