"""Every dtype and operator, and tensors that are unusual in some way."""

import itertools
import math

import pytest
import torch
import torch.distributed as dist

import reference
from reference import all_gather_single, assert_same_bits, reduce_scatter_single, reduced, sample

Op = dist.ReduceOp


@pytest.mark.parametrize("size", [1, 3])
def test_every_dtype_with_every_operator(run, engine, size):
    def body(me):
        factors = [0.3, -1.7, 2.0][:size]
        # Few bytes are reduced by every rank, and many in shares.
        for dtype, length in itertools.product(reference.REDUCIBLE, (112, 33_008)):
            inputs = [sample(length // dtype.itemsize, dtype, rank) for rank in range(size)]
            for name in reference.operators(dtype):
                print(dtype, name, length)
                tensor = inputs[me.rank].clone()
                dist.all_reduce(tensor, reference.reduce_op(name, factors[me.rank]))
                assert_same_bits(tensor, reduced(inputs, name, factors))

    run(body, size, engine=engine)


def test_the_corners_of_arithmetic(run):
    nan, inf, most = math.nan, math.inf, 2**63 - 1
    cases = [
        (torch.bfloat16, Op.SUM, [256, 1, 1], 258),  # Rounded at each step, it would stay 256.
        (torch.float16, Op.SUM, [60_000, 60_000, -60_000], 60_000),
        (torch.float16, Op.AVG, [60_000, 60_000, 60_000], 60_000),
        (torch.float16, Op.SUM, [60_000, 60_000, 0], inf),
        (torch.float32, Op.SUM, [inf, -inf, 0], nan),
        (torch.float32, Op.SUM, [2.0**-149] * 3, 3 * 2.0**-149),
        (torch.int8, Op.SUM, [127, 1, 0], -128),
        (torch.int8, Op.AVG, [127, 127, 126], 126),
        (torch.int32, Op.AVG, [-3, -3, -2], -2),
        (torch.int64, Op.AVG, [most] * 3, most),
        (torch.bool, Op.SUM, [True, True, False], True),
        (torch.bool, Op.BXOR, [True, True, False], False),
    ]
    for dtype, op, place in itertools.product(reference.FLOATS, (Op.MIN, Op.MAX), range(3)):
        cases.append((dtype, op, [nan if rank == place else rank for rank in range(3)], nan))

    def body(me):
        for dtype, op, values, result in cases:
            tensor = torch.tensor([values[me.rank]] * 77, dtype=dtype)
            dist.all_reduce(tensor, op)
            due = torch.tensor([result] * 77, dtype=dtype)
            assert str(tensor.tolist()) == str(due.tolist()), (dtype, op)  # So that NaN is NaN.

    run(body, 3)


def test_the_factor_of_premul_sum_may_be_a_tensor(run):
    def body(me):
        tensor = torch.ones(5)
        dist.all_reduce(tensor, reference.reduce_op("PREMUL_SUM", torch.tensor([me.rank + 0.5])))
        assert tensor.eq(2).all()

    run(body)


def test_ranks_may_differ_in_memory_format(run):
    def body(me):
        values = [sample(120, torch.float32, rank).view(2, 3, 4, 5) for rank in range(2)]
        layout = [torch.channels_last, torch.contiguous_format][me.rank]
        tensor = values[me.rank].clone(memory_format=layout)
        dist.all_reduce(tensor)
        assert torch.equal(tensor, values[0] + values[1])
        assert tensor.is_contiguous(memory_format=layout)

    run(body)


def test_scalars_and_lazy_views(run):
    def body(me):
        scalar = torch.tensor(me.rank + 1)
        dist.all_reduce(scalar)
        assert scalar.shape == () and scalar.item() == 3

        # torch's dispatcher would hand any backend a resolved copy of these two.
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        number = torch.tensor([1 + 2j])
        conjugate = number.clone().conj() if me.rank == 0 else number.clone()
        backend.allreduce([conjugate]).wait()
        assert conjugate.item() == 2
        negated = number.clone().conj().imag
        backend.allreduce([negated]).wait()
        assert negated.item() == -4

        output = torch.zeros(6)
        all_gather_single(output, torch.tensor(me.rank + 1.0).expand(3))
        assert output.tolist() == [1, 1, 1, 2, 2, 2]

        original = torch.ones(4)
        dist.all_reduce(copy_on_write := torch._lazy_clone(original))
        assert copy_on_write.eq(2).all() and original.eq(1).all()

        windows = torch.arange(12.0).as_strided((3, 2), (2, 3))  # Interleaved, yet disjoint.
        due = 2 * windows
        dist.all_reduce(windows)
        assert torch.equal(windows, due)

    run(body)


@pytest.mark.parametrize("count", [5, 600_001])
def test_inputs_may_alias_outputs(run, engine, count):
    def body(me):
        wholes = [sample(count * me.size, torch.int32, rank).view(-1, count) for rank in range(3)]
        total = reduced(wholes)
        for place in (me.rank, (me.rank + 1) % me.size):
            whole = wholes[me.rank].clone()
            reduce_scatter_single(whole[place], whole)
            assert torch.equal(whole[place], total[me.rank])

            whole[place] = wholes[0][me.rank]
            all_gather_single(whole, whole[place])
            assert torch.equal(whole, wholes[0])

        # Neither its own part nor another's, but across two.
        whole = wholes[me.rank].clone().flatten()
        reduce_scatter_single(whole[2 : 2 + count], whole)
        assert torch.equal(whole[2 : 2 + count], total[me.rank])

        whole = wholes[me.rank].clone()
        dist.all_to_all_single(whole, whole)
        assert torch.equal(whole, torch.stack([one[me.rank] for one in wholes]))

        whole = wholes[me.rank].clone()
        dist.scatter(whole[0], list(whole) if me.rank == 1 else None, src=1)
        assert torch.equal(whole[0], wholes[1][me.rank])
        dist.gather(whole[0], list(whole) if me.rank == 1 else None, dst=1)
        assert me.rank != 1 or torch.equal(whole, wholes[1])

    run(body, 3, engine=engine)


@pytest.mark.parametrize("async_op", [False, True])
def test_autograd_and_inference_mode(run, async_op):
    def double(tensor):
        due = tensor.detach() * 2
        if work := dist.all_reduce(tensor, async_op=async_op):
            work.wait()
        assert torch.equal(tensor, due)

    def body(me):
        for view in (lambda t: t, torch.t):
            leaf = view(torch.ones(2, 3)).requires_grad_()
            double(leaf)
            assert leaf.is_leaf and leaf.grad_fn is None
            double(leaf * 3)
            with torch.inference_mode():
                double(made_inside := view(torch.ones(2, 3)))
            double(made_inside)

    run(body)


@pytest.mark.slow
def test_counts_past_two_to_the_32(run, engine):
    count = 2**32 + 5
    marks = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, count - 1]

    def check(tensor, background, mark):
        assert tensor[marks].eq(mark).all()
        tensor[marks] = background
        assert [bound.item() for bound in tensor.aminmax()] == [background, background]
        tensor[marks] = mark

    def body(me):
        me.init(timeout=200)
        tensor = torch.full((count,), me.rank + 1, dtype=torch.uint8)
        tensor[marks] = 10
        dist.all_reduce(tensor)
        check(tensor, 3, 20)
        for move in (
            lambda: dist.broadcast(tensor, 0),
            lambda: dist.recv(tensor, 0) if me.rank else dist.send(tensor, 1),
        ):
            if me.rank == 1:
                tensor.zero_()
            move()
            check(tensor, 3, 20)

    run(body, engine=engine, init=False, limit=280)


def test_the_tensors_of_a_coalesced_call_may_share_memory(run, engine):
    def body(me):
        tied, x = torch.ones(3), torch.ones(6)
        dist.group.WORLD.allreduce_coalesced([tied, x[:3], tied, x[1::2]]).wait()
        assert tied.tolist() == [2] * 3 and x.tolist() == [2, 2, 2, 2, 1, 2]

        first, second, last = (
            torch.tensor([me.rank + 1]),
            torch.tensor([5, 6]),
            torch.zeros(4).long(),
        )
        dist.group.WORLD.allgather_into_tensor_coalesced([second, last], [first, second]).wait()
        assert second.tolist() == [1, 2] and last.tolist() == [5, 6, 5, 6]

    run(body, engine=engine)
