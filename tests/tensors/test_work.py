"""Work handles, futures, threads and the profiler."""

import contextlib
import ctypes
import gc
import os
import random
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import (
    allow_inflight_collective_as_graph_input_ctx,
    wait_tensor,
)
from torch.utils._python_dispatch import TorchDispatchMode

import ucc_safe
from mishaps import later
from ranks import check_sum
from reference import all_gather_single, reduce_scatter_single


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def start_before_the_peer(me, call, x):
    """Returns the work of a call that rank 1 makes only after the ranks' next meet()."""
    if me.rank == 1:
        me.meet()
    if call == "queued":
        dist.barrier(async_op=True)
    if call in ("running", "queued"):
        return dist.all_reduce(x, async_op=True)
    return (dist.isend if (call == "isend") == (me.rank == 0) else dist.irecv)(x, 1 - me.rank)


@pytest.mark.parametrize("call", ["running", "queued", "isend", "irecv"])
def test_a_call_keeps_the_memory_of_a_tensor_that_is_given_other_data(run, engine, call):
    def body(me):
        for step in (1, 2):
            # So large that freeing it unmaps it.
            x = torch.full((9_000_000,), me.rank + 1.0)[::step]
            work = start_before_the_peer(me, call, x)
            if me.rank == 0:
                x.data = torch.zeros(3, dtype=torch.float64)
                me.meet()
            work.wait()
            due = 0 if me.rank == 0 else {"isend": 1, "irecv": 2}.get(call, 3)
            assert x.eq(due).all() and work.result()[0] is x

    run(body, engine=engine)


@pytest.mark.parametrize("call", ["running", "queued", "isend", "irecv"])
def test_a_tensor_cannot_be_resized_until_its_call_is_over(run, call):
    def body(me):
        x = torch.full((100_000,), me.rank + 1.0)
        work = start_before_the_peer(me, call, x)
        if me.rank == 0:
            dist.all_reduce(x[:5], group=alone(me), async_op=True).wait()
            for resize in (lambda: x.untyped_storage().resize_(0), lambda: x.resize_(200_000)):
                with pytest.raises(RuntimeError, match="not resizable"):
                    resize()
            me.meet()
        work.wait()
        x.resize_(100_000)  # torch changes the shape before it finds that it cannot grow.
        assert x.eq({"isend": 1, "irecv": 2}.get(call, 3)).all()
        x.untyped_storage().resize_(0)

    def alone(me):
        return dist.new_group([me.rank], use_local_synchronization=True)

    run(body)


@pytest.mark.parametrize("call", ["running", "queued"])
@pytest.mark.parametrize("other", [torch.ones(4, dtype=torch.float64), torch.ones(2)])
def test_a_sparse_tensor_that_is_given_other_data_fails_its_call(run, call, other):
    def body(me):
        x = torch.ones(4).to_sparse()
        work = start_before_the_peer(me, call, x)
        if me.rank == 0:
            time.sleep(0.2)  # Not at the very moment when the call reads it.
            x.data = other.to_sparse()
            me.meet()
            with pytest.raises(ucc_safe.Error, match="on rank 0: the sparse tensor was given"):
                work.wait()
        else:
            with contextlib.suppress(ucc_safe.Error):
                work.wait()
                assert x.to_dense().eq(2).all()

    run(body)


def test_autograd_does_not_accumulate_into_an_input_in_flight(run):
    def body(me):
        weight, outputs = torch.ones(4, requires_grad=True), []

        def gather(gradient):
            outputs.append(torch.zeros(8))
            all_gather_single(outputs[-1], gradient, async_op=True)

        weight.register_hook(gather)
        if me.rank == 1:
            me.meet()
        dist.barrier(async_op=True)
        for factor in (1, 10):
            (weight * factor).sum().backward()
        if me.rank == 0:
            me.meet()
        dist.barrier()
        assert [output.tolist() for output in outputs] == [[1] * 8, [10] * 8]

    run(body)


def test_a_call_leaves_storages_as_resizable_as_they_were(run):
    def body(me):
        own, borrowed = torch.ones(4), torch.frombuffer(bytearray(16), dtype=torch.float32)
        for x in (own, borrowed):
            dist.irecv(x, 0)
        assert not own.untyped_storage().resizable()
        dist.group.WORLD.abort()
        assert own.untyped_storage().resizable() and not borrowed.untyped_storage().resizable()

    run(body, 1)


def test_futures_complete_unaided_and_hold_the_outputs(run, engine):
    def body(me):
        peer = 1 - me.rank
        own = torch.tensor([me.rank + 1.0])
        zeros, later = torch.zeros, {"async_op": True}
        for work, due in [
            (dist.all_reduce(own.clone(), **later), [[3]]),
            (dist.broadcast(own.clone(), 1, **later), [[2]]),
            (dist.all_gather([zeros(1), zeros(1)], own, **later), [[1], [2]]),
            (all_gather_single(zeros(2), own, **later), [[1, 2]]),
            (reduce_scatter_single(zeros(1), own.repeat(2), **later), [[3]]),
            (dist.all_to_all_single(zeros(4)[::2], own.repeat(2), **later), [[1, 2]]),
            (dist.barrier(**later), []),
            (dist.isend(own, peer), [[me.rank + 1]]),
            (dist.irecv(zeros(1), peer), [[peer + 1]]),
        ]:
            future = work.get_future()
            eventually(future.done)
            assert [tensor.tolist() for tensor in future.value()] == due
            assert work.is_completed() and work.wait() and work.wait()

    run(body, engine=engine)


def test_a_callback_may_wait_for_another_call(run, engine):
    def again(future):
        (tensor,) = future.value()
        return dist.all_reduce(tensor, async_op=True).get_future().wait()

    def body(me):
        if me.rank == 1:
            me.meet()
        future = dist.all_reduce(torch.ones(3), async_op=True).get_future().then(again).then(again)
        if me.rank == 0:
            me.meet()
        assert future.wait()[0].eq(8).all()

    run(body, engine=engine)


def test_a_callback_that_blocks_or_raises_harms_no_other(run):
    def body(me):
        entered, release = threading.Event(), threading.Event()

        def block(_):
            entered.set()
            release.wait()
            raise KeyError("from a callback")

        if me.rank == 0:
            blocked = dist.barrier(async_op=True).get_future().then(block)
            me.meet()
            entered.wait()
        else:
            me.meet()
            dist.barrier()
        assert dist.all_reduce(torch.ones(1), async_op=True).get_future().wait()[0].item() == 2
        release.set()
        if me.rank == 0:
            with pytest.raises(RuntimeError, match="from a callback"):
                blocked.wait()
        check_sum()

    run(body, limit=20)


def test_a_slow_callback_is_not_overtaken_by_the_next_of_its_group(run):
    def body(me):
        order = []

        def note(name, delay, _):
            time.sleep(delay)
            order.append(name)

        if me.rank == 1:
            me.meet()
        futures = [dist.barrier(async_op=True).get_future() for _ in range(2)]
        if me.rank == 0:
            futures[0] = futures[0].then(partial(note, "first", 0.6))
            futures[1] = futures[1].then(partial(note, "second", 0))
            me.meet()
        torch.futures.wait_all(futures)
        return order

    assert run(body).values[0] == ["first", "second"]


def test_a_signal_handler_may_wait_for_a_future_of_the_group_that_it_interrupted(run):
    def body(me):
        results = []

        def handler(*_):
            future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
            me.meet()
            results.append(future.wait()[0].item())

        if me.rank == 0:
            signal.signal(signal.SIGUSR1, handler)
            later(0.2, os.kill, os.getpid(), signal.SIGUSR1)
        else:
            me.meet()
        check_sum()
        if me.rank == 1:
            dist.all_reduce(torch.ones(1))
        return results

    assert run(body, limit=10).values[0] == [2]


def test_a_dispatch_mode_does_not_see_our_copies(run):
    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            seen.append(operator.namespace)
            return operator(*args, **kwargs or {})

    def body(me):
        with Recorder():
            x = torch.ones(4, 3).t()  # The first operator in a mode imports Dynamo, which is slow.
        seen.clear()
        me.meet()
        work = dist.all_reduce(x, async_op=True) if me.rank == 0 else None
        with Recorder():
            me.meet()
            work.wait() if work else dist.all_reduce(x)
        assert x.eq(2).all() and "aten" not in seen

    seen = []
    run(body)


def test_a_synchronous_call_may_be_waited_for_as_a_graph_input(run):
    def body(me):
        x = torch.ones(1)
        with allow_inflight_collective_as_graph_input_ctx():
            dist.all_reduce(x)
            assert wait_tensor(x) == 2

    run(body)


def test_a_dropped_work_completes_and_lets_go_of_its_tensors(run, engine):
    def body(me):
        kept, dropped = torch.ones(100_000, 2).t(), torch.ones(300_000)
        dist.all_reduce(dropped, async_op=True)
        dist.all_reduce(kept, async_op=True)
        watched = weakref.ref(dropped.untyped_storage())
        del dropped
        gc.collect(0)
        eventually(lambda: kept.eq(2).all())
        eventually(lambda: watched() is None)

    run(body, engine=engine)


def test_calls_advance_while_their_maker_holds_the_gil(run, engine):
    def body(me):
        fifo = me.folder / "fifo"
        if me.rank == 0:
            os.mkfifo(fifo)
        me.meet()
        if me.rank == 1:
            time.sleep(0.2)
        for _ in range(3):
            # Only the backend holds these, and freeing memory that NumPy owns takes the GIL.
            tensor = torch.from_numpy(torch.ones(300, 500).numpy()).t()
            future = dist.all_reduce(tensor, async_op=True).get_future().then(lambda f: f.value())
            dist.recv(torch.ones(99_999), 0) if me.rank else dist.isend(torch.ones(99_999), 1)
            del tensor
        if me.rank == 0:
            ctypes.PyDLL(None).open(bytes(fifo), os.O_RDONLY)  # Blocks, and keeps the GIL.
        assert future.wait()[0].eq(2).all()
        if me.rank == 1:
            os.open(fifo, os.O_WRONLY)

    run(body, engine=engine, limit=20)


def test_an_expired_wait_leaves_the_call_running(run, engine):
    def body(me):
        tensor = torch.ones(3)
        if me.rank == 1:
            me.meet()
        work = dist.all_reduce(tensor, async_op=True)
        if me.rank == 0:
            with pytest.raises(ucc_safe.CollectiveTimeoutError, match="the call goes on"):
                work.wait(timedelta(milliseconds=50))
            assert not work.is_completed()
            me.meet()
        work.wait()
        assert tensor.eq(2).all()

    run(body, engine=engine)


def test_an_expired_wait_in_a_subgroup_names_the_global_rank(run):
    def body(me):
        pair = dist.new_group([1, 2])
        if me.rank == 1:
            work = dist.irecv(torch.zeros(1), 2, pair)
            with pytest.raises(ucc_safe.CollectiveTimeoutError) as caught:
                work.wait(timedelta(milliseconds=10))
            assert caught.value.ranks == [2]
        me.meet()
        if me.rank == 2:
            dist.send(torch.ones(1), 1, pair)
        elif me.rank == 1:
            work.wait()

    run(body, 3)


def test_calls_on_one_tensor_run_in_order(run, engine):
    def body(me):
        tensor = torch.ones(40, 2, dtype=torch.int64).t()
        works = [dist.all_reduce(tensor, async_op=True) for _ in range(50)]
        dist.all_reduce(tensor)
        assert tensor.eq(2**51).all() and all(work.is_completed() for work in works)

    run(body, engine=engine)


def test_ranks_may_use_groups_in_different_orders(run, engine):
    def body(me):
        groups = [dist.new_group() for _ in range(4)]
        tensors = [torch.full((700_000,), float(i)) for i in range(4)]
        order = range(4) if me.rank == 0 else reversed(range(4))
        works = [dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in order]
        for work in works:
            work.wait()
        assert all(tensor.eq(2 * i).all() for i, tensor in enumerate(tensors))

    run(body, engine=engine)


def test_threads_drive_groups_at_once(run, engine):
    def drive(number, group):
        counts, rank = random.Random(number), group.rank()
        for _ in range(30):
            count = counts.choice([1, 5000, 100_000])
            check_sum(group, count)
            # All threads share the default group for these.
            send = dist.isend(torch.full((count,), number), (rank + 1) % 3, tag=number)
            dist.recv(received := torch.full((count,), -1), (rank - 1) % 3, tag=number)
            send.wait()
            assert received.eq(number).all()

    def body(me):
        groups = [dist.new_group() for _ in range(4)]
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(drive, range(4), groups))

    run(body, 3, engine=engine)


def test_the_future_of_a_failed_call_holds_its_error(run):
    def body(me):
        work = dist.all_reduce(torch.ones(me.rank + 1), async_op=True)
        with pytest.raises(RuntimeError, match="ranks disagree"):
            work.get_future().wait()
        with pytest.raises(ucc_safe.MismatchError):
            work.wait()
        assert work.is_completed()

    run(body)


@pytest.mark.parametrize("all_threads", [False, True])
def test_a_call_may_outlive_the_profile_in_which_it_began(run, all_threads):
    def body(me):
        config = torch.profiler._ExperimentalConfig(profile_all_threads=all_threads)
        work = dist.irecv(torch.ones(4), 0)
        for _ in range(10):
            with torch.profiler.profile(experimental_config=config) as profile:
                dist.isend(torch.ones(4), 0).wait()
                work.wait()
                for _ in range(600):
                    torch.ones(3).sum()
                work = dist.irecv(torch.ones(4), 0)
            assert any(event.name == "ucc_safe:recv" for event in profile.events())

    run(body, 1)


def test_a_wait_whose_time_is_already_up_expires_at_once(run):
    def body(me):
        with pytest.raises(ucc_safe.CollectiveTimeoutError, match="after 0 s"):
            dist.irecv(torch.ones(1), 0).wait(timedelta(seconds=-2))

    run(body, 1, limit=10)


def test_the_profiler_sees_one_event_for_each_call(run):
    def body(me):
        with torch.autograd.profiler.profile(record_shapes=True) as profile:
            dist.all_reduce(torch.ones(2, 3))
            dist.broadcast(torch.ones(4), 0, async_op=True).wait()
            dist.recv(torch.ones(5)) if me.rank else dist.send(torch.ones(5), 1)
        events = [event for event in profile.function_events if event.name.startswith("ucc_safe")]
        return [(event.name, event.input_shapes) for event in events]

    for events, last in zip(run(body).values, ["send", "recvAnySource"], strict=True):
        assert events == [
            ("ucc_safe:all_reduce", [[2, 3]]),
            ("ucc_safe:broadcast", [[4]]),
            (f"ucc_safe:{last}", [[5]]),
        ]
