"""Programs whose results on a device are compared with those on the CPU.

`place` puts a tensor where it is wanted. Each returns all tensors that it has used.
"""

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp


def down(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def assert_same(program, me, place, *arguments):
    """torch.testing would import half of torch anew in every rank."""
    on_cpu, on_device = (program(me, where, *arguments) for where in (torch.clone, place))
    for wanted, got in zip(on_cpu, on_device, strict=True):
        assert got.allclose(wanted), f"{got} is not {wanted}"


def every_collective(me, place, strided):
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
    dist.all_reduce(make(6), async_op=True).wait()
    dist.all_reduce(make(6, torch.int16), async_op=True).wait()
    dist.all_reduce(make(0))
    dist.all_reduce(make(6, torch.complex64))
    premul = dist._make_nccl_premul_sum(rank + 0.5)
    dist.all_reduce(make(6), premul)
    dist.all_reduce(make(6, torch.float16), premul)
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


def overlapping_coalesced_calls(me, place):
    def make(count):
        return place(torch.arange(count) + 100.0 * me.rank)

    tied, halved, shifted, chain = make(4), make(4), make(6), make(4 * me.size)
    for op, tensors in [
        (ReduceOp.SUM, [tied, tied]),
        (dist._make_nccl_premul_sum(0.5), [halved, halved]),
        (ReduceOp.SUM, [shifted[:4], shifted[2:]]),
    ]:
        with dist._coalescing_manager():
            for tensor in tensors:
                dist.all_reduce(tensor, op)
    # Each output holds the other's input.
    first, second = chain.chunk(2)
    with dist._coalescing_manager():
        dist.all_gather_into_tensor(first, second[:2])
        dist.all_gather_into_tensor(second, first[:2])
    return [down(tensor) for tensor in (tied, halved, shifted, chain)]
