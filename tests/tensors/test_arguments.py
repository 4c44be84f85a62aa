"""A bad argument raises at once, is named, and leaves the group usable."""

import pytest
import torch
import torch.distributed as dist
from torch import ones

from ranks import check_sum
from reference import all_gather_single, reduce_op, reduce_scatter_single

Op = dist.ReduceOp


def world():
    return dist.group.WORLD


def rooted(options, root):
    options.rootRank = root
    return options


def freed():
    tensor = ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


def shrunk():
    tensor = ones(1 << 20)
    tensor.untyped_storage().resize_(16)
    return tensor


def splits(output, given):
    return lambda: dist.all_to_all_single(ones(4), ones(4), output, given)


# For rank 0 of two: what is wrong, the call, and what its error must say.
MISTAKES = {
    "splits too small": (splits([2, 2], [2, 1]), r"input_split_sizes \[2, 1\] must add up"),
    "splits too large": (splits([2, 3], [2, 2]), r"output_split_sizes \[2, 3\] must add up"),
    "splits overflow": (splits([2, 2], [2**63 - 1] * 2), "input_split_sizes"),
    "negative split": (splits([2, 2], [5, -1]), "input_split_sizes.*negative"),
    "too many splits": (splits([2, 1, 1], [2, 2]), "output_split_sizes has length 3"),
    "own split differs": (splits([1, 3], [2, 2]), "sends to itself"),
    "rows do not divide": (lambda: dist.all_to_all_single(ones(3), ones(3)), "3 rows"),
    "root too large": (lambda: dist.broadcast(ones(1), 2), r"src\) is 2"),
    "negative root": (lambda: dist.reduce(ones(1), -1), r"dst\) is -1"),
    "root past 32 bits": (
        lambda: world().broadcast([ones(1)], rooted(dist.BroadcastOptions(), 2**32)),
        "is 4294967296",
    ),
    "peer too large": (lambda: dist.isend(ones(1), 2), "dst is 2"),
    "negative peer": (lambda: world().recv([ones(1)], -2, 0), "src is -2"),
    "negative tag": (lambda: dist.isend(ones(1), 1, tag=-1), "tag is -1"),
    "short list": (lambda: dist.all_gather([ones(1)], ones(1)), "tensor_list has length 1"),
    "long list": (lambda: dist.reduce_scatter(ones(1), [*ones(3, 1)]), "input_list has length 3"),
    "gather list": (lambda: dist.gather(ones(1), [ones(1)]), "gather_list has length 1"),
    "scatter list": (lambda: dist.scatter(ones(1), [ones(1)]), "scatter_list has length 1"),
    "gather sizes": (lambda: dist.gather(ones(1), [ones(2), ones(1)]), "tensor has 1 elements"),
    "all-to-all list": (lambda: dist.all_to_all([*ones(2, 1)], [ones(1)]), "input_tensor_list"),
    "two tensors": (lambda: world().allreduce([ones(1), ones(1)]), "tensors"),
    "output size": (lambda: all_gather_single(ones(5), ones(2)), "output_tensor has 5 elements"),
    "input size": (lambda: reduce_scatter_single(ones(2), ones(5)), "input has 5 elements"),
    "output dtype": (lambda: all_gather_single(ones(2).int(), ones(1)), "output_tensor.*int32"),
    "bitwise floats": (lambda: dist.all_reduce(ones(1), Op.BAND), "op is .*float32"),
    "average of bool": (lambda: dist.all_reduce(ones(1).bool(), Op.AVG), "op is .*bool"),
    "scaled integers": (
        lambda: dist.all_reduce(ones(1).int(), reduce_op("PREMUL_SUM", 0.5)),
        "op is .*int32",
    ),
    "largest complex": (
        lambda: dist.reduce_scatter(ones(1).cfloat(), [*ones(2, 1).cfloat()], Op.MAX),
        "(?i)op.*complex",
    ),
    "sum of float8": (lambda: dist.all_reduce(ones(1).to(torch.float8_e5m2)), "float8_e5m2"),
    "expanded output": (lambda: dist.all_reduce(ones(1).expand(3)), "tensor overlaps itself"),
    "sliding windows": (lambda: dist.irecv(ones(9).unfold(0, 3, 2), 1), "tensor overlaps itself"),
    "repeated output": (lambda: dist.all_gather([ones(1)] * 2, ones(1)), "overlap each other"),
    "sparse broadcast": (lambda: dist.broadcast(ones(2).to_sparse(), 0), "(?i)sparse"),
    "sparse maximum": (lambda: dist.all_reduce(ones(2).to_sparse(), Op.MAX), "op must be SUM"),
    "freed storage": (lambda: dist.all_reduce(freed()), "tensor.*storage"),
    "shrunk storage": (lambda: dist.all_reduce(shrunk(), async_op=True), "tensor.*storage"),
    "last of a batch": (
        lambda: dist.all_reduce_coalesced([ones(2), ones(1).expand(2)]),
        "overlaps itself",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_on_one_rank(run, mistake):
    call, words = MISTAKES[mistake]

    def body(me):
        if me.rank == 0:
            with pytest.raises((ValueError, RuntimeError), match=words) as caught:
                call()
            assert not isinstance(caught.value, dist.DistBackendError)
        me.meet()
        check_sum()

    run(body, limit=20)


def test_a_group_of_one_is_as_strict(run):
    def body(me):
        for mistake in ("root too large", "bitwise floats", "expanded output", "output size"):
            call, words = MISTAKES[mistake]
            with pytest.raises(ValueError, match=words):
                call()
        check_sum()

    run(body, 1)


def test_a_mistake_inside_a_batch_does_not_leave_later_calls_unfinished(run):
    def body(me):
        operations = [dist.P2POp(dist.irecv, ones(1).expand(3), 1 - me.rank)]
        with pytest.raises(ValueError, match="overlaps itself"):
            dist.batch_isend_irecv(operations)
        # Had torch begun a batch, it would never end it, and would queue this call for good.
        check_sum(count=1_000_000)

    run(body)
