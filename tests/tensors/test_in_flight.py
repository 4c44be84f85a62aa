"""What a program may do to the tensors of a call, and what torch knows of the call's writes."""

import functools
import mmap
import warnings

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from ranks import check_sum


def while_in_flight(me, x, act):
    """Rank 0 acts while its allreduce of x waits for rank 1. Returns the call's Work."""
    if me.rank == 0:
        work = dist.all_reduce(x, async_op=True)
        act()
    me.meet()
    return work if me.rank == 0 else dist.all_reduce(x, async_op=True)


def test_autograd_notices_what_a_call_overwrote(run):
    def body(me):
        writers = [
            dist.all_reduce,
            lambda x: dist.all_gather_into_tensor(x, torch.ones(2)),
            lambda x: dist.all_reduce(x, async_op=True).wait(),
        ]
        for write in writers:
            saved = torch.ones(4, requires_grad=True).sigmoid()
            write(saved.detach())
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                saved.sum().backward()

        leaf = torch.zeros(4, requires_grad=True)
        saved = leaf.sigmoid()
        dist.reduce_scatter_tensor(torch.empty(2), saved.detach())
        saved.sum().backward()
        assert leaf.grad.eq(0.25).all()

    run(body)


def test_a_write_in_flight_fails_the_call_on_every_rank(run):
    def body(me):
        x = torch.ones(50_000)
        with pytest.raises(ucc_safe.Error, match=r"rank 0.*modified in place") as caught:
            while_in_flight(me, x, lambda: x.mul_(3)).wait()
        assert caught.value.ranks == [0]

    run(body)


def test_other_slices_and_chained_calls_may_write(run):
    def body(me):
        rows = torch.ones(2, 50_000)
        while_in_flight(me, rows[0], lambda: rows[1].mul_(3)).wait()
        assert rows[:, 0].tolist() == [2, 1 if me.rank else 3]
        x = torch.ones(50_000)
        for work in [dist.all_reduce(x, async_op=True) for _ in range(3)]:
            work.wait()
        assert x.eq(8).all()

    run(body)


def test_a_refused_resize_keeps_the_shape(run):
    def body(me):
        x = torch.ones(10, 10)

        def resize():
            with pytest.raises(RuntimeError, match="resiz"):
                x.resize_(1000)
            assert x.shape == (10, 10)

        while_in_flight(me, x, resize).wait()
        assert x.eq(2).all() and x.resize_(1000).shape == (1000,)

    run(body)


def test_a_move_to_shared_memory_in_flight_is_right_or_an_error(run):
    def body(me):
        x = torch.ones(2_000_000)
        try:
            while_in_flight(me, x, x.share_memory_).wait()
        except ucc_safe.Error as error:
            assert error.ranks == [0]
        else:
            assert x.eq(2).all()

    run(body)


def test_lazy_views_get_their_results(run):
    def body(me):
        z = torch.tensor([2 + 5j, -1 + 3j])
        dist.all_reduce(z.conj().imag)
        assert z.tolist() == [2 + 10j, -1 + 6j]
        z *= me.rank == 0
        dist.group.WORLD.broadcast([z.conj()]).wait()  # dist.broadcast refuses such a view.
        assert z.tolist() == [2 + 10j, -1 + 6j]

    run(body)


def test_a_read_only_mapping_is_an_input_and_never_an_output(run, tmp_path):
    (tmp_path / "weights").write_bytes(bytes([7]) * 8192)

    def body(me):
        with (tmp_path / "weights").open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            weights = torch.frombuffer(mapping, dtype=torch.uint8)
        with pytest.raises(ValueError, match="read-only"):
            dist.all_reduce(weights)
        dist.all_gather_into_tensor(both := torch.zeros(16384, dtype=torch.uint8), weights)
        assert both.eq(7).all()

    run(body)


def test_a_sparse_tensor_without_its_storage_is_refused(run):
    def body(me):
        for part in (torch.Tensor._indices, torch.Tensor._values):
            x = torch.eye(300).to_sparse()
            part(x).untyped_storage().resize_(0)
            with pytest.raises(ValueError, match="storage"):
                dist.all_reduce(x)
        check_sum()

    run(body)


class MarksDirty(torch.autograd.Function):
    @staticmethod
    def forward(context, x, works):
        context.mark_dirty(x)
        works.append(dist.all_reduce(x, async_op=True))
        return x


def test_new_versions_without_a_write_are_no_failure(run):
    def body(me):
        for change in (lambda x: x.unsqueeze_(0), lambda x: x.set_(x.clone()).add_(1)):
            x = torch.ones(50_000)
            before = x.data
            while_in_flight(me, x, functools.partial(change, x)).wait()
            assert before.eq(2).all()
        x, works = torch.ones(50_000, requires_grad=True) * 1, []
        if me.rank == 1:
            me.meet()
        MarksDirty.apply(x, works)
        if me.rank == 0:
            me.meet()
        works[0].wait()
        assert x.eq(2).all()

    run(body)


def test_a_refused_out_argument_has_its_shape_after_the_wait(run):
    def body(me):
        x = torch.ones(8)

        def grow():
            with pytest.raises(RuntimeError, match="resiz"), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                torch.add(torch.ones(1 << 20), 1, out=x)

        while_in_flight(me, x, grow).wait()
        assert x.tolist() == [2] * 8

    run(body)


@pytest.mark.parametrize("setting", ["after another group's call", "in inference mode"])
def test_a_write_in_flight_is_noticed(run, setting):
    def body(me):
        # Larger than one round, which rank 0 would send before the write.
        group, x, gathered = dist.new_group(), torch.ones(500_000), torch.zeros(1_000_000)
        first = functools.partial(dist.broadcast, x, 0, group, async_op=True)
        with torch.inference_mode(setting == "in inference mode"):
            if me.rank == 0:
                earlier = first() if setting != "in inference mode" else None
                work = dist.all_gather(list(gathered.chunk(2)), x, async_op=True)
            me.meet()
            if setting != "in inference mode":
                (earlier if me.rank == 0 else first()).wait()
            if me.rank == 0:
                x.fill_(99)
            me.meet()
            with pytest.raises(ucc_safe.Error, match=r"rank 0.*modified in place"):
                work.wait() if me.rank == 0 else dist.all_gather(list(gathered.chunk(2)), x)

    run(body)


def test_an_output_in_flight_is_refused_as_an_input_elsewhere(run):
    def body(me):
        group, x = dist.new_group(), torch.ones(1)

        def use_it():
            for call in (
                lambda: dist.isend(x, 1),
                lambda: dist.all_reduce(x, group=group),
                lambda: dist.all_reduce(torch.ones(1), dist._make_nccl_premul_sum(x)),
            ):
                with pytest.raises(ValueError, match="output of another call that has not"):
                    call()

        while_in_flight(me, x, use_it).wait()
        dist.all_reduce(x, group=group)
        assert x == 4

    run(body)
