"""Calls on device tensors are ordered on streams, and among each other."""

import random
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import device
import ucc_safe
from device.calls import down, routes, up, warm_up


def sum_is_ordered(me, gpu):
    """The input is written late and the backend is slow, so each missing wait shows."""
    x = up([0.0] * 4)
    gpu.slow_down_backend_copies(200)
    gpu.sleep(0.8)
    x.copy_(torch.ones(4), non_blocking=True)
    dist.all_reduce(x[::2])
    return down(x).tolist() == [2.0, 1.0, 2.0, 1.0]


def future_is_ordered(me, gpu):
    x = up([0.0] * 4)
    gpu.slow_down_backend_copies(200)
    gpu.sleep(0.8)
    x.copy_(torch.ones(4), non_blocking=True)
    future = dist.all_reduce(x[::2], async_op=True).get_future()
    tripled = future.then(lambda done: torch.ops.aten.mul_.Scalar(done.value()[0], 3))
    gpu.set_stream(7)
    return down(tripled.wait()).tolist() == [6.0, 6.0]


def message_is_ordered(me, gpu):
    x = up([0.0] * 4)[::2]
    gpu.slow_down_backend_copies(200)
    me.meet()
    if me.rank == 0:
        gpu.sleep(0.8)
        x.copy_(torch.ones(2), non_blocking=True)
        dist.send(x, 1)
    else:
        dist.recv(x, 0)
    return down(x).tolist() == [1.0, 1.0]


@pytest.mark.parametrize("fault", [None, "drop_backend_waits", "drop_caller_waits"])
@pytest.mark.parametrize(
    ("check", "route"),
    [
        (sum_is_ordered, "staged"),
        (sum_is_ordered, "nccl"),
        (sum_is_ordered, "ucc"),
        (future_is_ordered, "nccl"),
        (message_is_ordered, "staged"),
        (message_is_ordered, "nccl"),
    ],
)
def test_results_are_right_exactly_when_event_waits_work(on_device, check, route, fault):
    def body(me, gpu):
        warm_up(me)
        if fault:
            getattr(gpu, fault)()
        return check(me, gpu)

    assert all(on_device(body, 2, route).values) == (fault is None)


@pytest.mark.parametrize("records", [True, False])
def test_allocator_cannot_reuse_a_tensor_in_flight(on_device, records):
    def body(me, gpu):
        warm_up(me)
        if not records:
            gpu.drop_stream_records()
        x, output = up([1.0] * 6), up([0.0] * 6)
        gpu.slow_down_backend_copies(700)
        work = dist.all_gather_into_tensor(output, x[::2], async_op=True)
        gpu.set_stream(7)
        work.wait()
        del work, x
        gpu.set_stream(0)
        time.sleep(0.1)
        usurper = up([9.0] * 6)
        gpu.set_stream(7)
        return down(output).eq(1).all().item() and down(usurper).eq(9).all().item()

    assert all(on_device(body).values) == records


@routes
def test_async_calls_return_while_the_stream_is_busy_and_keep_their_order(on_device, route):
    def body(me, gpu):
        x, y = up([1.0]), up([0.0])
        gpu.close_gate()
        works = [dist.all_reduce(x, async_op=True) for _ in range(3)]
        works.append(dist.isend(up_later(5.0), 1) if me.rank == 0 else dist.irecv(y, 0))
        time.sleep(0.2)
        assert not any(work.is_completed() for work in works)
        me.meet()
        gpu.open_gate()
        while not all(work.is_completed() for work in works):
            time.sleep(0.001)
        assert (down(x).item(), down(y).item()) == (8, 5 * me.rank)

    def up_later(value):
        return torch.tensor([value]).to(device.NAME, non_blocking=True)

    on_device(body, 2, route)


def test_messages_keep_their_order_and_need_only_their_two_ranks(on_device):
    def body(me, gpu):
        if me.rank == 0:
            first = up([1.0])
            gpu.sleep(0.3)
            for work in [dist.isend(first, 1), dist.isend(torch.tensor([2.0]), 1)]:
                work.wait()
            dist.send(up([3.0]), 1, tag=9)
        elif me.rank == 1:
            got = [up([0.0]) for _ in range(3)]
            tagged = dist.irecv(got[2], 0, tag=9)
            assert dist.recv(got[0]) == dist.recv(got[1], 0) == 0
            tagged.wait()
            assert [down(x).item() for x in got] == [1, 2, 3]

    on_device(body, 3)


def test_messages_take_nccl_after_the_first_collective(on_device):
    def body(me, gpu):
        warm_up(me)
        dist.barrier()
        me.meet()
        peer = 1 - me.rank
        sent = [up([10.0 * me.rank + tag] * (tag + 1)) for tag in range(3)]
        got = [up([0.0] * (tag + 1)) for tag in range(3)]
        # NCCL alone would deadlock on the first two lines, and ignore the tags.
        works = [dist.isend(sent[tag], peer, tag=tag) for tag in range(3)]
        works += [dist.irecv(got[tag], peer if tag else None, tag=tag) for tag in [2, 0, 1]]
        for work in works:
            work.wait()
        assert [down(x).tolist() for x in got] == [
            [10 * peer + tag] * (tag + 1) for tag in range(3)
        ]
        assert ucc_safe.status()["calls"]["nccl"] == 1 + 6

        # With a CPU tensor at either end, it goes through the host.
        x = up([1.0]) if me.rank == 0 else torch.zeros(1)
        dist.send(x, 1) if me.rank == 0 else dist.recv(x, 0)
        x = torch.ops.aten.mul_.Scalar(x, 2 + me.rank)
        dist.recv(x, 1) if me.rank == 0 else dist.send(x, 0)
        assert down(x).item() == 3 and ucc_safe.status()["calls"]["nccl"] == 1 + 6

        with pytest.raises(ucc_safe.MismatchError):
            dist.send(sent[1], 1) if me.rank == 0 else dist.recv(got[2], 0)
        gpu.synchronize()

    on_device(body)


@pytest.mark.parametrize("waiting", [0, 1])
def test_message_does_not_overtake_a_collective_that_is_not_launched(on_device, waiting):
    def body(me, gpu):
        warm_up(me)
        x, y = up([1.0]), up([5.0 * me.rank])
        work = dist.all_reduce(x, async_op=True) if me.rank == waiting else None
        dist.send(y, 0) if me.rank == 1 else dist.recv(y, 1)
        (work or dist.all_reduce(x, async_op=True)).wait()
        assert (down(x).item(), down(y).item()) == (2, 5)
        assert not any(entry.startswith("messages") for entry in gpu.journal())

    on_device(body)


@pytest.mark.parametrize("seed", range(3))
def test_random_messages_among_the_collectives_of_two_groups(on_device, seed):
    """The stand-in gives wrong data, or hangs, if two ranks launch in different orders."""

    def body(me, gpu):
        program, own = random.Random(seed), random.Random(seed * 10 + me.rank)
        groups = [dist.group.WORLD, dist.new_group()]
        for group in groups:
            warm_up(me, group)
        for _ in range(25):
            calls = []
            for tag in range(6):
                group, (source, target) = program.choice(groups), program.sample(range(3), 2)
                x = up([float(tag + me.rank)] * (tag + 1))
                if program.random() < 0.3:
                    calls.append(
                        (partial(dist.all_reduce, x, group=group, async_op=True), x, 3 * tag + 3)
                    )
                elif me.rank in (source, target):
                    call, peer = (dist.isend, target) if me.rank == source else (dist.irecv, source)
                    message = (partial(call, x, peer, group, tag), x, tag + source)
                    calls.insert(own.randint(0, len(calls)), message)
            works = []
            for call, _, _ in calls:
                time.sleep(own.choice([0, 0, 0.002]))
                works.append(call())
            for work, (_, x, wanted) in zip(works, calls, strict=True):
                work.wait()
                assert down(x).eq(wanted).all()
        return sum(entry.startswith("messages") for entry in gpu.journal())

    assert all(on_device(body, 3).values)


def test_future_of_a_batch_orders_the_stream(on_device):
    def body(me, gpu):
        x, y = up([me.rank + 1.0]), up([0.0])
        gpu.slow_down_backend_copies(200)
        backend = dist.group.WORLD
        backend._start_coalescing(x.device)
        dist.isend(x, 1 - me.rank)
        dist.irecv(y, 1 - me.rank)
        future = backend._end_coalescing(x.device).get_future()
        gpu.set_stream(7)
        future.wait()
        assert down(y).item() == 2 - me.rank

    on_device(body)


def test_caller_runs_ahead_of_the_device_until_a_barrier(on_device):
    def body(me, gpu):
        warm_up(me)
        x = up([1.0])
        gpu.close_gate()
        for _ in range(5):
            dist.all_reduce(x)
        barrier = dist.barrier(async_op=True)
        time.sleep(0.2)
        assert not barrier.is_completed()
        me.meet()
        gpu.open_gate()
        barrier.wait()
        assert down(x).item() == 32
        dist.destroy_process_group()
        assert gpu.journal()[-1] == "shutdown"

    assert on_device(body).outputs == ["", ""]


def test_launches_keep_the_callers_order_across_groups(on_device):
    def body(me, gpu):
        other = dist.new_group()
        warm_up(me)
        warm_up(me, other)
        if me.rank == 0:
            first = dist.all_reduce(up([1.0] * 11), async_op=True)
            second = dist.all_reduce(up([1.0] * 22), group=other, async_op=True)
        else:  # So that rank 0's second call is cleared long before its first.
            second = dist.all_reduce(up([1.0] * 22), group=other, async_op=True)
            time.sleep(0.5)
            first = dist.all_reduce(up([1.0] * 11), async_op=True)
        first.wait()
        second.wait()
        return gpu.journal()[-2:]

    assert on_device(body).values[0] == ["reduce 11", "reduce 22"]
