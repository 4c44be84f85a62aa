"""Makes a step's call, and knows its right answer."""

import torch
import torch.distributed as dist

REDUCTIONS = {"SUM": torch.sum, "MAX": torch.amax, "MIN": torch.amin}


class WrongValue(Exception):
    pass


def start(step, number, group, in_flight=lambda output: None):
    """Makes the call, and returns a function that waits for it and checks it."""
    members = dist.get_process_group_ranks(group)
    rank, size, index = dist.get_rank(), len(members), dist.get_rank(group)
    dtype, op = getattr(torch, step.dtype), getattr(dist.ReduceOp, step.op)
    options = {"group": group, "async_op": step.is_async}

    def piece(source, target=0):
        # Small enough for every sum to be exact in every dtype.
        return ((torch.arange(step.count) + 3 * source + 5 * target + number) % 13).to(dtype)

    def reduced(target=0):
        pieces = torch.stack([piece(source, target) for source in members])
        return REDUCTIONS[step.op](pieces.double(), 0).to(dtype)

    def blank(pieces=1):
        return torch.full((pieces * step.count,), 111, dtype=dtype)

    def for_each():
        return torch.cat([piece(rank, target) for target in members])

    def from_each(target=0):
        return torch.cat([piece(source, target) for source in members])

    is_root = rank == step.root
    output = expected = piece(rank).view(step.shape)
    works = []
    match step.kind:
        case "all_reduce":
            expected = reduced()
            works = [dist.all_reduce(output, op, **options)]
        case "broadcast":
            expected = piece(step.root)
            works = [dist.broadcast(output, step.root, **options)]
        case "reduce":
            expected = reduced() if is_root else piece(rank)
            works = [dist.reduce(output, step.root, op, **options)]
        case "all_gather":
            output, expected = blank(size), from_each()
            works = [dist.all_gather(list(output.chunk(size)), piece(rank), **options)]
        case "reduce_scatter":
            output, expected = blank(), reduced(rank)
            works = [dist.reduce_scatter(output, list(for_each().chunk(size)), op, **options)]
        case "all_to_all":
            output, expected = blank(size), from_each(rank)
            works = [dist.all_to_all_single(output, for_each(), **options)]
        case "gather":
            output, expected = blank(size), from_each() if is_root else blank(size)
            outputs = list(output.chunk(size)) if is_root else None
            works = [dist.gather(piece(rank), outputs, step.root, **options)]
        case "scatter":
            output, expected = blank(), piece(step.root, rank)
            inputs = list(for_each().chunk(size)) if is_root else None
            works = [dist.scatter(output, inputs, step.root, **options)]
        case "barrier":
            works = [dist.barrier(**options)]
        case "ring" if size > 1:
            output, expected = blank(), piece(members[index - 1])
            works = [
                dist.isend(piece(rank), members[(index + 1) % size], group, tag=number),
                dist.irecv(output, members[index - 1], group, tag=number),
            ]
    in_flight(output)

    def finish():
        for work in filter(None, works):
            work.wait()
        if not torch.equal(output, expected):
            raise WrongValue(f"step {number}, {step}: got {output}, expected {expected}")

    return finish
