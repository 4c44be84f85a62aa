"""Sends and recvs of CUDA tensors."""

import os
import random
import time
from functools import partial

import pytest
import torch
import torch.distributed as dist

import cudasim
import ucc_safe
from gpu import (
    GPUS,
    HOST_MEMORY,
    KEEP_GPU,
    LARGE,
    blank,
    check_sum,
    data,
    exchange,
    expect,
    keep_stream_busy,
    needs_gpu,
    on_hardware,
    own,
    simulated,
)
from mishaps import wait_until

pytestmark = needs_gpu


@simulated
def test_first_message_of_a_group_takes_nccl_and_needs_only_its_two_ranks(on_gpus):
    def body(me):
        x, journal = own(LARGE), cudasim.Journal()
        if me.rank < 2:
            dist.recv(x, 0) if me.rank else dist.send(x, 1)
            torch.cuda.synchronize()
            pinned = [one for one in journal.entries("allocation") if one["memory"] == "pinned"]
            assert journal.bytes_to_host() == 0 and sum(one["bytes"] for one in pinned) <= 4096
            assert ucc_safe.status()["calls"]["nccl"] == 1
            expect(x, data(0, LARGE))

    on_gpus(body, 3, warm=False)


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize("sends_first", [False, True])
def test_large_sends_and_recvs_overlap_in_either_order(on_gpus, size, sends_first):
    def body(me):
        ahead, behind = (me.rank + 1) % size, (me.rank - 1) % size
        for _ in range(3):
            x = blank(LARGE)
            calls = [partial(dist.irecv, x, behind), partial(dist.isend, own(LARGE), ahead)]
            for work in [call() for call in (calls[::-1] if sends_first else calls)]:
                work.wait()
            expect(x, data(behind, LARGE))
        assert ucc_safe.status()["calls"]["nccl"] == 6

    on_gpus(body, size, warm=False)


@pytest.mark.parametrize("late", [0, 1])
def test_device_synchronize_covers_even_the_first_message(on_gpus, late):
    def body(me):
        for _ in range(2):
            x = own()
            time.sleep(0.3 * (me.rank == late))
            work = dist.irecv(x, 0) if me.rank else dist.isend(x, 1)
            torch.cuda.synchronize()
            expect(x, data(0))
            x.fill_(0)
            work.wait()

    on_gpus(body, warm=False)


@pytest.mark.parametrize("late", [0, 1])
def test_host_runs_ahead_of_a_late_peer(on_gpus, late):
    def body(me):
        exchange()
        tensors = [own(count) for count in (8, LARGE, 9)]
        if me.rank == late:
            wait_until((me.folder / "returned").exists)
        for x in tensors:
            dist.recv(x, 0) if me.rank else dist.send(x, 1)
        (me.folder / "returned").touch()
        for x in tensors:
            expect(x, data(0, len(x)))

    on_gpus(body)


@pytest.mark.parametrize("warm", [False, True])
def test_recv_may_be_posted_before_a_barrier(on_gpus, warm):
    def body(me):
        x = own()
        work = dist.irecv(x, 0) if me.rank else None
        dist.barrier()
        work.wait() if work else dist.send(x, 1)
        expect(x, data(0))

    on_gpus(body, warm=warm)


def test_first_recvs_in_two_groups_do_not_wait_for_each_other(on_gpus):
    def body(me):
        groups, x, peer = [dist.new_group(), dist.new_group()], blank(), 1 - me.rank
        for work in [dist.irecv(x, peer, groups[me.rank]), dist.isend(own(), peer, groups[peer])]:
            work.wait()
        expect(x, data(peer))

    on_gpus(body)


def test_pending_recv_holds_up_no_stream_of_another_group(on_gpus):
    def body(me):
        groups = [dist.new_group() for _ in range(4 if GPUS < 2 else 33)]
        for group in groups:
            check_sum(group)
        x = own()
        work = dist.irecv(x, 0) if me.rank else None
        for group in [None, *groups]:
            dist.barrier(group)
        work.wait() if work else dist.send(x, 1)
        expect(x, data(0))

    on_gpus(body)


def test_polling_one_recv_holds_up_no_other(on_gpus):
    def body(me):
        exchange()
        first, second = blank(), blank()
        if me.rank == 0:
            late, tagged = dist.irecv(first), dist.irecv(second, 1, tag=1)
            time.sleep(0.3)
            assert not late.is_completed()
            tagged.wait()
            dist.send(second.cpu().cuda(), 1)
            late.wait()
            expect(first, data(1))
        else:
            dist.send(own(), 0, tag=1)
            dist.recv(first, 0)
            dist.send(first, 0)
        torch.cuda.synchronize()

    on_gpus(body)


@simulated
def test_send_may_be_overwritten_if_nccl_is_declined_after_the_pair_has_connected(on_gpus):
    def body(me):
        x = own(LARGE)
        work = dist.irecv(x, 0) if me.rank else None
        if me.rank == 0:
            dist.isend(own(), 1, tag=1)  # so that it has a GPU, and accepts
        me.meet()
        cudasim.corrupt_next_reduction()
        check_sum()
        if me.rank == 0:
            dist.send(x, 1)
            x.fill_(0)
        else:
            dist.recv(blank(), 0, tag=1)
            work.wait()
            expect(x, data(0, LARGE))

    on_gpus(body, warm=False, engine="shm,nccl")


@on_hardware
def test_large_exchange_with_one_hardware_queue(on_gpus):
    """Megatron asks for this. A recv and a send are two kernels, which must run side by side."""
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    on_gpus(lambda me: [exchange(16 * LARGE) for _ in range(3)], env=env, timeout=20)


@pytest.mark.parametrize("connected", [False, True])
def test_tags_any_source_strides_and_cpu_tensors_keep_their_order(on_gpus, connected):
    def body(me):
        if connected:
            exchange()
        places = [torch.Tensor.cuda, torch.clone, lambda x: x.repeat_interleave(2).cuda()[::2]]
        ends = [(send, recv) for send in places for recv in places]
        if me.rank == 0:
            keep_stream_busy(0.1)
            works = [dist.isend(data(99).cuda(), 1, tag=5)]
            works += [dist.isend(send(data(i)), 1) for i, (send, _) in enumerate(ends * 2)]
        else:
            got = [recv(data(-1)) for _, recv in ends * 2]
            works = [dist.irecv(x, 0 if i < len(ends) else None) for i, x in enumerate(got)]
            works.append(dist.irecv(tagged := blank(), 0, tag=5))
        for work in works:
            work.wait()
        if me.rank == 1:
            for i, x in [*enumerate(got), (99, tagged)]:
                expect(x, data(i))

    on_gpus(body)


@pytest.mark.parametrize("gpu_rank", [0, 1])
def test_peer_that_never_uses_a_gpu(on_gpus, gpu_rank):
    def body(me):
        for _ in range(2):
            x = own(LARGE) if me.rank == gpu_rank else data(me.rank, LARGE)
            dist.recv(x, 0) if me.rank else dist.send(x, 1)
            expect(x, data(0, LARGE))
        assert ("cuda" in ucc_safe.status()["engines"]) == (me.rank == gpu_rank)

    on_gpus(body, warm=False)


def test_ranks_that_share_a_gpu_go_through_host_memory(on_gpus):
    def body(me):
        os.environ.pop("NCCL_HOSTID", None)
        torch.cuda.set_device(0)
        exchange(LARGE)
        assert "nccl" not in ucc_safe.status()["calls"]

    on_gpus(body, warm=False)


def test_empty_message_and_message_to_oneself(on_gpus):
    def body(me):
        exchange(0)
        group, x = dist.group.WORLD, blank()
        for work in [group.send([own()], me.rank, 0), group.recv([x], me.rank, 0)]:
            work.wait()
        expect(x, data(me.rank))

    on_gpus(body)


def test_future_of_a_batch_orders_the_stream(on_gpus):
    def body(me):
        for tag in [0, 0, 1]:
            x, y, group = own(), blank(), dist.group.WORLD
            keep_stream_busy(0.1)
            group._start_coalescing(x.device)
            dist.isend(x, 1 - me.rank, tag=tag)
            dist.irecv(y, 1 - me.rank, tag=tag)
            future = group._end_coalescing(x.device).get_future()
            with torch.cuda.stream(torch.cuda.Stream()):
                future.wait()
                expect(y, data(1 - me.rank))

    on_gpus(body)


@pytest.mark.parametrize(("seed", "env"), [(0, {}), (1, {}), (2, KEEP_GPU), (3, HOST_MEMORY)])
def test_random_messages_among_the_collectives_of_two_groups(on_gpus, seed, env):
    """All messages have one size, so only their values show a wrong order."""

    def body(me):
        program, local = random.Random(seed), random.Random(seed * 10 + me.rank)
        groups = [dist.group.WORLD, dist.new_group()]
        check_sum(groups[1])
        for _ in range(25):
            sends, recvs, sums = [], [], []
            for number in range(8):
                group, (source, target) = program.choice(groups), program.sample(range(3), 2)
                tag = program.choice([0, 0, 0, 1])
                place = local.choice([torch.Tensor.cuda] * 4 + [torch.clone])
                if program.random() < 0.2:
                    x = data(number).cuda()
                    call = partial(dist.all_reduce, x, group=group, async_op=True)
                    sums.append((call, x, 3 * data(number)))
                elif me.rank == source:
                    x = place(data(number))
                    sends.append((partial(dist.isend, x, target, group, tag), x, data(number)))
                elif me.rank == target:
                    x = place(data(-1))
                    recvs.append((partial(dist.irecv, x, source, group, tag), x, data(number)))
            started = []
            while lists := [calls for calls in (sends, recvs, sums) if calls]:
                call, x, wanted = local.choice(lists).pop(0)
                time.sleep(local.choice([0, 0, 0.002]))
                started.append((call(), x, wanted))
            for work, x, wanted in started:
                work.wait()
                expect(x, wanted)

    on_gpus(body, 3, env=env)
