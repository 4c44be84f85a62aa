"""Collectives are ordered on streams as NCCL's are, and do not block the host."""

import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import cudasim
import ucc_safe
from gpu import (
    HOST_MEMORY,
    blank,
    check_sum,
    exchange,
    expect,
    keep_stream_busy,
    needs_gpu,
    own,
    simulated,
    total,
)
from mishaps import wait_until

pytestmark = needs_gpu

MIB = 1 << 20
routes = pytest.mark.parametrize("env", [{}, HOST_MEMORY], ids=["nccl", "host memory"])


def poll(work):
    while not work.is_completed():
        time.sleep(0.001)


WAITS = [
    lambda work: work.wait(),
    lambda work: work.wait(timedelta(seconds=30)),
    lambda work: work.synchronize(),
    lambda work: work.block_current_stream(),
    lambda work: work.result(),
    lambda work: work.get_future().wait(),
    lambda work: work.get_future().then(lambda done: done.value()[0]).wait(),
    lambda work: torch.cuda.synchronize(),
    poll,
]


@routes
@pytest.mark.parametrize("late", ["host", "stream"])
def test_every_way_of_waiting_covers_an_async_call(on_gpus, env, late):
    def body(me):
        for wait in WAITS:
            x, source = blank(), own()
            if me.rank == 1:
                (time.sleep if late == "host" else keep_stream_busy)(0.1)
            work = dist.all_reduce(x.copy_(source), async_op=True)
            with torch.cuda.stream(torch.cuda.Stream()):
                wait(work)
                expect(x, total())

    on_gpus(body, env=env)


@pytest.mark.parametrize(("env", "async_op"), [({}, False), ({}, True), (HOST_MEMORY, True)])
def test_host_runs_ahead_of_a_late_peer(on_gpus, env, async_op):
    def body(me):
        x, returned = own(), me.folder / "returned"
        if me.rank == 1:
            wait_until(returned.exists)
        for _ in range(5):
            if work := dist.all_reduce(x, async_op=async_op):
                work.wait()
        returned.touch()
        expect(x, 16 * total())

    on_gpus(body, env=env)


@simulated
def test_kernel_waits_behind_a_gate_on_the_callers_stream_and_thread(on_gpus):
    def body(me):
        x, stream, journal = own(), torch.cuda.Stream(), cudasim.Journal()
        torch.cuda.synchronize()
        if me.rank == 1:
            wait_until((me.folder / "launched").exists)
        with torch.cuda.stream(stream):
            dist.all_reduce(x)
            (me.folder / "launched").touch()
            expect(x, total())
        [launch] = journal.nccl_launches()
        assert (launch["stream"], launch["tid"]) == (stream.cuda_stream, os.getpid())
        return [gate["stream"] == stream.cuda_stream for gate in journal.entries("wait_value")]

    assert on_gpus(body).values[0] == [True]


@routes
def test_calls_of_a_group_run_in_order_without_a_wait(on_gpus, env):
    def body(me):
        x = own(16)[::2]
        keep_stream_busy(0.2)
        works = [dist.all_reduce(x, async_op=True) for _ in range(2)]
        dist.all_reduce(x)
        expect(x, 4 * total(16)[::2])
        assert all(work.wait() for work in works)

    on_gpus(body, env=env)


def test_expired_wait_leaves_the_call_running(on_gpus):
    def body(me):
        x = own()
        if me.rank == 1:
            wait_until((me.folder / "expired").exists)
        work = dist.all_reduce(x, async_op=True)
        if me.rank == 0:
            assert not work.is_completed()
            with pytest.raises(ucc_safe.CollectiveTimeoutError, match="the call goes on"):
                work.wait(timedelta(milliseconds=100))
            (me.folder / "expired").touch()
        work.wait()
        expect(x, total())

    on_gpus(body)


def test_barrier_waits_for_the_streams_of_all_ranks(on_gpus):
    def body(me):
        x = own()  # Its upload would wait for the busy stream.
        me.meet()
        if me.rank == 1:
            keep_stream_busy(3)
        work = dist.all_reduce(x, async_op=True)
        barrier = dist.barrier(async_op=True)
        assert not barrier.is_completed()
        barrier.wait()
        assert work.is_completed()

    on_gpus(body)


@simulated
def test_launches_keep_the_callers_order(on_gpus):
    def body(me):
        groups = [None, dist.new_group(), dist.new_group(backend="nccl")]
        for count, group in enumerate(groups, 8):
            check_sum(group, count)
        exchange()
        tensors, message, journal = [own(8), own(9), own(10)], own(11), cudasim.Journal()
        if me.rank == 1:
            wait_until((me.folder / "launched").exists)
        works = [dist.irecv(message, 0) if me.rank else dist.isend(message, 1)]
        for x, group in zip(tensors, groups, strict=True):
            works.append(dist.all_reduce(x, group=group, async_op=True))
        assert [launch["bytes"] // 4 for launch in journal.nccl_launches()] == [11, 8, 9, 10]
        (me.folder / "launched").touch()
        torch.cuda.synchronize()

    on_gpus(body)


@pytest.mark.parametrize("async_op", [False, True])
def test_memory_can_be_reused_as_soon_as_the_call_has_been_waited_for(on_gpus, async_op):
    def body(me):
        shard = own(2 * MIB)
        dist.all_gather_into_tensor(blank(4 * MIB), shard)
        if me.rank == 1:
            wait_until((me.folder / "measured").exists)
        allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        for _ in range(6):
            source = torch.empty(4 * MIB, device="cuda")
            if work := dist.all_gather_into_tensor(source, shard, async_op=async_op):
                work.wait()
            del source, work
        assert (torch.cuda.memory_allocated(), torch.cuda.memory_reserved()) == (
            allocated,
            reserved,
        )
        (me.folder / "measured").touch()
        torch.cuda.synchronize()

    on_gpus(body)


@routes
def test_tensors_of_a_call_that_nobody_waits_for_are_held_until_it_is_over(on_gpus, env):
    def body(me):
        dist.all_gather_into_tensor(output := blank(16), own())
        allocated = torch.cuda.memory_allocated()
        if me.rank == 1:
            wait_until((me.folder / "reused").exists)
        x = torch.full((8,), 7.0, device="cuda")
        dist.all_gather_into_tensor(output, x, async_op=True)
        if me.rank == 0:
            with pytest.raises(RuntimeError, match="not resizable"):
                x.untyped_storage().resize_(0)
        del x
        torch.full((8,), -1.0, device="cuda")
        (me.folder / "reused").touch()
        torch.cuda.synchronize()
        expect(output, torch.full((16,), 7.0))
        while torch.cuda.memory_allocated() > allocated:
            time.sleep(0.005)

    on_gpus(body, env=env)


@simulated
def test_gates_open_while_the_host_waits_for_a_kernel_to_load(on_gpus):
    def body(me):
        for dtype in [torch.float32, torch.float32, torch.float64, torch.int16]:
            x = own(16).cpu().to(dtype).cuda()[::2]
            time.sleep(0.1 * me.rank)
            dist.all_reduce(x, async_op=True).wait()
            expect(x, total(16)[::2].to(dtype))
        exchange()

    on_gpus(body, env={"CUDASIM_LOADING_WAITS": "1"})


@simulated
def test_no_thread_opens_another_gpu(on_gpus):
    def body(me):
        for _ in range(2):
            time.sleep(0.1 * me.rank)
            dist.all_reduce(own(), async_op=True).get_future().then(lambda done: None)
            dist.all_reduce(own().cpu().short().cuda(), async_op=True)
            for tag in [0, 1]:
                work = dist.irecv(blank(), tag=tag) if me.rank else dist.isend(own(), 1, tag=tag)
                work.get_future().then(lambda done: None)
            del work
            exchange()
        dist.destroy_process_group()
        time.sleep(0.2)
        return {gpu: entry["thread"] for gpu, entry in cudasim.contexts().items()}

    assert [len(contexts) for contexts in on_gpus(body).values] == [1, 1]


def test_profiler_shows_the_call(on_gpus):
    def body(me):
        activities = [torch.profiler.ProfilerActivity.CPU]
        with torch.profiler.profile(activities=activities, record_shapes=True) as profile:
            check_sum()
        ours = [event for event in profile.events() if event.name == "ucc_safe:all_reduce"]
        assert [event.input_shapes for event in ours] == [[[8]]]

    on_gpus(body)
