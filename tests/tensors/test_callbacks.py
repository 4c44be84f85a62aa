"""Callbacks of futures that are slow, blocked, or make collectives."""

import threading
import time
import weakref

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from mishaps import wait_until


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
