"""Calls that have equal counts and dtypes, and still are not the same call."""

import re

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from ranks import check_sum


def mismatch(call):
    with pytest.raises(ucc_safe.MismatchError) as caught:
        call()
    return caught.value.ranks, str(caught.value)


SHAPED_CALLS = {
    "all_reduce": dist.all_reduce,
    "broadcast": lambda x, group: dist.broadcast(x, 0, group),
    "all_gather": lambda x, group: dist.all_gather([x.clone() for _ in range(3)], x, group),
    "reduce_scatter": lambda x, group: dist.reduce_scatter(x.clone(), [x] * 3, group=group),
    "all_to_all": lambda x, group: dist.all_to_all([x.clone() for _ in range(3)], [x] * 3, group),
}


def test_equal_counts_in_other_shapes_are_refused(run, engine):
    def body(me):
        for name, call in SHAPED_CALLS.items():
            x = torch.full((10, 3) if me.rank == 2 else (5, 6), me.rank + 1.0)
            ranks, message = mismatch(lambda call=call, x=x: call(x, group=dist.new_group()))
            assert ranks == [2] and "10x3" in message and "5x6" in message, (name, message)
            assert x.eq(me.rank + 1).all()

    run(body, 3, engine=engine)


def test_a_message_in_another_shape_is_refused(run, engine):
    def body(me):
        x = torch.full((2, 15) if me.rank else (5, 6), float(me.rank))
        ranks, message = mismatch(lambda: dist.recv(x, 0) if me.rank else dist.send(x, 1))
        assert ranks == [0, 1] and "2x15" in message and "5x6" in message
        assert x.eq(me.rank).all()

    run(body, engine=engine)


def test_flat_tensors_and_dimensions_of_one_fit(run):
    def body(me):
        values = torch.arange(30.0)
        for shape in [(30,), (5, 1, 6), (1, 30), (1, 5, 6, 1)]:
            x = values.view(shape if me.rank else (5, 6)).clone()
            dist.all_reduce(x)
            dist.send(x, 0) if me.rank else dist.recv(x.zero_(), 1)
            assert x.flatten().equal(2 * values)

    run(body)


def test_a_gather_along_a_later_dimension_is_refused(run):
    def body(me):
        part = torch.ones(3, 5)
        with pytest.raises(ValueError, match="first dimension"):
            dist.all_gather_into_tensor(torch.empty(3, 10), part)
        for shape in [(6, 5), (2, 3, 5), (30,)]:
            dist.all_gather_into_tensor(whole := torch.empty(shape), part * me.rank)
            assert whole.flatten().tolist() == [0] * 15 + [1] * 15

    run(body)


def test_fsdp_labels_are_compared_and_others_are_only_shown(run):
    def body(me):
        with torch.profiler.record_function(f"my own step on rank {me.rank}"):
            check_sum()
        with torch.profiler.record_function(f"FSDP::all_gather (layers.{7 + me.rank})"):
            return mismatch(check_sum)[1]

    for message in run(body).values:
        assert "layers.7" in message and "layers.8" in message


@pytest.mark.parametrize("other", ["the program's", "ucc_safe.internal.other"])
def test_our_own_call_matches_no_other(run, engine, other):
    def body(me):
        with torch.profiler.record_function(["ucc_safe.internal.grow", other][me.rank]):
            return mismatch(check_sum)[1]

    for message in run(body, engine=engine).values:
        assert (
            "ucc_safe's own all_reduce" in message and 'under "ucc_safe.internal.grow"' in message
        )


def test_a_mismatch_shows_each_sides_line_and_thread(run):
    def validate():
        dist.all_reduce(torch.ones(2))

    def train():
        dist.all_reduce(torch.ones(3), async_op=True).wait()

    for message in run(lambda me: mismatch([validate, train][me.rank])[1]).values:
        for rank, name in enumerate(["validate", "train"]):
            line = (
                rf"rank {rank} made it at test_comparisons.py:\d+ in {name}, on thread MainThread"
            )
            assert re.search(line, message), message


@pytest.mark.parametrize("count", [3, 200_000])
def test_outputs_in_memory_that_ranks_share_are_refused(run, count):
    common = torch.ones(2, count).share_memory_()

    def body(me):
        dist.all_reduce(common[me.rank])  # Separate parts of it are fine.
        me.meet()
        dist.all_gather_into_tensor(gathered := torch.zeros(2 * count), common[0])
        assert gathered.eq(2).all()
        ranks, message = mismatch(lambda: dist.all_reduce(common[0]))
        assert ranks == [0, 1] and "same shared memory" in message

    run(body)
    assert common.eq(2).all()
