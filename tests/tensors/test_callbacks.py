"""Callbacks of futures that are slow, blocked, or make collectives."""

import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from mishaps import wait_until
from ucc_safe import _registration


def summed(value):
    dist.all_reduce(x := torch.tensor([value]))
    return x.item()


def test_a_slow_callback_keeps_its_turn(run):
    def body(me):
        def slow(_):
            time.sleep(3.5 * (me.rank == 0))  # Long enough for the next callback to start.
            return summed(1)

        if me.rank == 1:
            me.meet()
        works = [dist.all_reduce(torch.ones(1), async_op=True) for _ in range(2)]
        callbacks = slow, lambda _: summed(50)
        futures = [work.get_future().then(one) for work, one in zip(works, callbacks, strict=True)]
        if me.rank == 0:
            me.meet()
        return [future.wait() for future in futures]

    assert run(body).values == [[2, 100]] * 2


def test_a_callback_that_races_with_the_main_thread_is_never_paired_with_it(run):
    def body(me):
        main_has_called = threading.Event()

        def from_callback(_):
            if me.rank == 0:
                main_has_called.wait()
            return summed(1)

        if me.rank == 1:
            me.meet()
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future().then(from_callback)
        if me.rank == 0:
            me.meet()
        else:
            time.sleep(0.3)
        work = dist.all_reduce(torch.tensor([50]), async_op=True)
        main_has_called.set()
        with pytest.raises(ucc_safe.MismatchError, match="a group of its own"):
            work.wait()
        with pytest.raises(RuntimeError, match="a group of its own"):
            future.wait()

    run(body)


def test_a_blocked_callback_holds_no_other_calls_tensors(run):
    def body(me):
        other, release = dist.new_group(), threading.Event()
        if me.rank == 1:
            me.meet()
        blocked = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        blocked = blocked.then(lambda _: me.rank == 1 or release.wait())
        if me.rank == 0:
            me.meet()
        x = torch.ones(100_000)
        storage = weakref.ref(x.untyped_storage())
        assert dist.all_reduce(x, group=other, async_op=True).get_future().wait()[0].eq(2).all()
        del x
        wait_until(lambda: storage() is None)
        release.set()
        assert blocked.wait()

    run(body)


def started_on_rank_one_last(me, start):
    """Calls start() so that its calls cannot finish on rank 0 before it has returned."""
    if me.rank == 1:
        me.meet()
    started = start()
    if me.rank == 0:
        me.meet()
    return started


def test_a_callback_of_another_group_is_never_paired_with_the_main_thread(run):
    def body(me):
        other, has_called = dist.new_group(), threading.Event()

        def reduce(value):
            work = dist.all_reduce(torch.tensor([value]), async_op=True)
            has_called.set()
            work.wait()

        def from_callback(_):
            assert me.rank == 0 or has_called.wait()
            reduce(1)

        if me.rank == 1:
            me.meet()
        future = dist.all_reduce(torch.ones(1 << 22), group=other, async_op=True).get_future()
        chained = future.then(from_callback)
        if me.rank == 0:
            me.meet()
            has_called.wait()
        with pytest.raises(ucc_safe.MismatchError, match="a group of its own"):
            reduce(50)
        with pytest.raises(RuntimeError, match="a group of its own"):
            chained.wait()

    run(body)


def test_callbacks_of_result_futures_keep_their_turn(run):
    def body(me):
        def slow(_):
            time.sleep(0.4 * (me.rank == 0))
            return summed(1)

        def start():
            works = [dist.all_reduce(torch.ones(1 << 22), async_op=True) for _ in range(2)]
            results = [work.get_future_result() for work in works]
            return results[0].then(slow), results[1].then(lambda _: summed(50))

        return [future.wait() for future in started_on_rank_one_last(me, start)]

    assert run(body).values == [[2, 100]] * 2


def test_destroy_lets_a_callback_make_its_call(run):
    def body(me):
        world, x = dist.group.WORLD, torch.ones(1)

        def start():
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
            return future.then(lambda _: (time.sleep(0.2), world.allreduce([x]).wait()))

        started_on_rank_one_last(me, start)
        dist.destroy_process_group()
        return x.item()

    assert run(body).values == [2, 2]


def test_at_exit_a_callback_may_still_use_a_newer_group(run):
    def body(me):
        older, newer, x = dist.new_group(), dist.new_group(), torch.ones(1)
        time.sleep(0.5 * me.rank)
        first = dist.all_reduce(x, group=older, async_op=True).get_future()
        first.then(lambda _: dist.all_reduce(x, group=newer))
        _registration.at_exit()
        assert x == 4

    run(body)
