"""UCC_SAFE_NONFINITE=raise."""

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from ranks import check_sum
from reference import reduce_scatter_single

RAISE = {"UCC_SAFE_NONFINITE": " Raise"}
NAN, INF = float("nan"), float("inf")


def refused(ranks, call, *arguments):
    with pytest.raises(ucc_safe.Error, match="not finite") as caught:
        call(*arguments)
    assert caught.value.ranks == ranks
    return str(caught.value)


def test_all_ranks_hear_of_the_first_bad_value_and_go_on(run, engine):
    def body(me):
        x = torch.ones(1_500_000)
        if me.rank == 1:
            x[1_234_567], x[1_400_000] = NAN, INF
        assert "rank 1 has NaN at index 1234567" in refused([1], dist.all_reduce, x)
        assert x[:1000].eq(1).all()
        x = torch.tensor([1, -INF if me.rank else 1.0])
        work = dist.all_reduce(x, async_op=True)
        later = dist.all_reduce(y := torch.ones(3), async_op=True)
        assert "rank 2 has -inf at index 1" in refused([1, 2], work.wait)
        later.wait()
        assert y.eq(3).all() and ucc_safe.status()["error"] is None

    assert run(body, 3, engine=engine, env=RAISE).outputs == [""] * 3


def test_dtypes_layouts_and_calls(run):
    def body(me):
        def holding(value, dtype=torch.float32):
            x = torch.ones(2, 3, dtype=torch.complex128 if dtype.is_complex else torch.float64)
            x[1, 0] = value if me.rank == 1 else 1
            return x.to(dtype)

        for dtype in (torch.float16, torch.bfloat16, torch.float64, torch.float8_e5m2):
            outputs = [holding(1, dtype), holding(1, dtype)]
            assert "inf at index 3" in refused([1], dist.all_gather, outputs, holding(INF, dtype))
        assert "inf at index 3" in refused([1], dist.broadcast, holding(INF), 1)
        assert "NaN" in refused([1], dist.all_reduce, holding(complex(0, NAN), torch.complex64))
        assert "index 1" in refused([1], dist.all_reduce, holding(NAN).t())
        refused([1], dist.all_reduce, holding(NAN).to_sparse())
        refused([1], dist.all_gather, [torch.ones(2, 3), torch.ones(2, 3)], holding(NAN))
        refused([1], reduce_scatter_single, torch.ones(1, 3), holding(NAN))
        parts = [torch.ones(2, 3), holding(NAN)]
        assert "of tensor 1" in refused([1], dist.reduce_scatter, torch.ones(2, 3), parts)

        # Outputs may hold anything, and large values are not infinite.
        dist.broadcast(holding(NAN), 0)
        dist.all_gather([holding(NAN), holding(NAN)], torch.full((2, 3), 3e38))
        dist.all_reduce(torch.ones(0))
        dist.all_reduce(torch.ones(3, dtype=torch.int32))
        dist.barrier()
        check_sum()
        with pytest.raises(ucc_safe.MismatchError, match="all_reduce"):
            dist.all_reduce(torch.full((4 + me.rank,), NAN))

    run(body, env=RAISE)


def test_a_world_of_one(run):
    run(lambda me: refused([0], dist.all_reduce, torch.tensor([NAN])), 1, env=RAISE)


def test_it_is_off_by_default(run):
    def body(me):
        dist.all_reduce(x := torch.tensor([INF if me.rank else 1.0]))
        assert x.isinf()

    run(body)
