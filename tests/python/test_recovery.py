"""Carrying on after a loss. Partitions are in tests/chaos."""

import gc
import os
import signal
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from mishaps import (
    SLACK,
    all_pids,
    die,
    expect,
    footprint,
    init_on_store_of_rank_0,
    interrupt,
    later,
    mark,
    since_mark,
    sum_for_ever,
)
from ranks import check_sum
from ucc_safe import AbortedError, BootstrapError, Error, MismatchError, PeerError, shrink, status

IMPATIENT = {"UCC_SAFE_PEER_TIMEOUT": "1.5"}


def check_world(me, members):
    """The default group works, and is made of these original ranks in this order."""
    found = [None] * dist.get_world_size()
    dist.all_gather_object(found, me.rank)
    assert found == members and members[dist.get_rank()] == me.rank
    x = torch.full((300_000,), float(me.rank))
    dist.all_reduce(x)
    assert x.eq(sum(members)).all()
    if len(members) > 1:
        rank, size, received = dist.get_rank(), len(members), torch.zeros(1)
        sending = dist.isend(torch.tensor([float(me.rank)]), (rank + 1) % size)
        dist.recv(received, (rank - 1) % size)
        sending.wait()
        assert received == members[rank - 1]


def test_shrink_renews_a_failed_world_of_one(run):
    def body(me):
        old, old_name = dist.new_group(), dist.group.WORLD.group_name
        dist.group.WORLD.abort()
        assert shrink() == [0] and dist.group.WORLD.group_name != old_name
        check_sum()
        with pytest.raises(Error):
            old.allreduce([torch.ones(1)]).wait()

    run(body, 1)


def test_a_world_that_was_shut_down_does_not_shrink_into_worlds_of_one(run):
    def body(me):
        dist.group.WORLD.shutdown()
        with pytest.raises(ValueError, match="has been shut down"):
            shrink()

    run(body)


@pytest.mark.parametrize("lost", [[], [0]])
def test_a_mesh_from_before_the_shrink_raises_and_a_new_one_works(run, lost):
    def sharded():
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        return distribute_tensor(torch.arange(6.0), mesh, [Shard(0)])

    def body(me):
        old = sharded()
        assert old.sum().full_tensor() == 15
        me.meet()
        if me.rank in lost:
            die(me)
        sys.modules["numpy"] = None  # torch does not require it.
        shrink()
        assert sharded().sum().full_tensor() == 15
        if lost:  # Otherwise the meshes are equal, and torch may take either.
            with pytest.raises(RuntimeError, match="Could not resolve the process group"):
                old.sum().full_tensor()

    run(body, 3, dies=lost)


def test_tracebacks_have_one_rank_prefix_after_shrinks(run):
    def body(me):
        sys.excepthook = sys.__excepthook__  # Other tests make groups in this process's parent.
        me.init()
        shrink()
        shrink()
        sys.excepthook(KeyError, KeyError("a bug"), None)

    assert run(body, 1, init=False).outputs == ["[rank0]: KeyError: 'a bug'\n"]


def test_a_timeout_in_seconds_is_refused_and_loses_nothing(run):
    def body(me):
        with pytest.raises(TypeError, match="timedelta"):
            shrink(timeout=3)
        check_sum()

    run(body)


def test_shrink_again_and_again_down_to_one(run, engine):
    """The first loss takes the job's store, and the last the store of the shrunken job."""

    def body(me):
        init_on_store_of_rank_0(me)
        members = [0, 1, 2, 3]
        for victim in [0, 2, 1]:
            old = dist.new_group()
            me.meet(*{0, 1, 2, 3} - set(members))
            if me.rank == victim:
                later(0.02, die, me)
            expect(me, PeerError, [members.index(victim)], lambda: sum_for_ever(count=100_000))
            former = shrink()
            assert since_mark(me) < 1 + 2 + SLACK
            assert former == [rank for rank, member in enumerate(members) if member != victim]
            members.remove(victim)
            check_world(me, members)
            assert status()["engines"]["cpu"] == [engine if len(members) > 1 else "local"]
            with pytest.raises(Error):
                old.allreduce([torch.ones(1)]).wait()
        assert shrink() == [0]
        dist.destroy_process_group()

    assert run(body, 4, engine=engine, init=False, dies=[0, 1, 2]).outputs[3] == ""


@pytest.mark.parametrize(("second", "delay"), [(0, None), (0, 0.005), (2, 0.02)])
def test_another_rank_dies_during_the_shrink(run, engine, second, delay):
    def body(me):
        me.meet()
        if me.rank == 1:
            die(me)
        expect(me, PeerError, [1])
        if me.rank == second:
            die(me) if delay is None else later(delay, die, me)
        members = [0, 1, 2, 3, 4]
        while second in (members := [members[former] for former in shrink()]):
            with pytest.raises(PeerError):
                sum_for_ever()
        assert since_mark(me) < 1 + 2 + SLACK
        check_world(me, [rank for rank in (0, 2, 3, 4) if rank != second])

    run(body, 5, engine=engine, dies=[1, second])


def test_shrink_frees_survivors_that_wait_in_another_group(run, engine):
    def body(me):
        pair = dist.new_group([0, 1])
        me.meet()
        if me.rank == 2:
            die(me)
        expect(me, PeerError, [2], lambda: check_sum(pair if me.rank == 1 else None))
        assert shrink() == [0, 1]
        check_world(me, [0, 1])

    run(body, 3, engine=engine, dies=[2])


def test_shrink_frees_a_survivor_that_is_making_a_group(run):
    def body(me):
        me.meet()
        if me.rank == 2:
            die(me)
        ahead = me.rank == 1
        expect(me, PeerError, [2], lambda: dist.new_group([0, 1]) if ahead else check_sum())
        assert shrink() == [0, 1]
        check_world(me, [0, 1])

    run(body, 3, dies=[2], limit=15)


def test_shrink_with_nobody_lost_renews_a_failed_group(run):
    def body(me):
        with pytest.raises(MismatchError):
            dist.all_reduce(torch.ones(1 + me.rank))
        assert shrink() == [0, 1]
        check_world(me, [0, 1])

    run(body, 2)


def test_frozen_rank_wakes_to_find_itself_excluded(run, engine):
    def body(me):
        pids = all_pids(me)
        if me.rank == 0:
            die(me, signal.SIGSTOP)
            with pytest.raises(PeerError, match="excluded"):
                sum_for_ever()
            for allow_minority in (False, True):
                with pytest.raises(PeerError, match="excluded"):
                    shrink(allow_minority=allow_minority)
            return me.meet()
        expect(me, PeerError, [0], within=2.5)
        assert shrink() == [1, 2]
        check_world(me, [1, 2])
        os.kill(pids[0], signal.SIGCONT)
        me.meet()
        check_world(me, [1, 2])

    run(body, 3, engine=engine, env=IMPATIENT)


def test_half_is_no_majority_unless_the_caller_insists(run):
    def body(me):
        me.meet()
        if me.rank >= 2:
            die(me, signal.SIGSTOP)
        with pytest.raises(PeerError):
            check_sum()
        assert "no majority" in expect(me, PeerError, [2, 3], shrink, within=5)
        assert shrink(allow_minority=True) == [0, 1]
        check_world(me, [0, 1])

    run(body, 4, env=IMPATIENT, dies=[2, 3])


def test_the_dead_do_not_count_against_a_majority(run):
    def body(me):
        me.meet()
        if me.rank > 0:
            die(me)
        with pytest.raises(PeerError):
            check_sum()
        assert shrink() == [0]

    run(body, 4, dies=[1, 2, 3])


@pytest.mark.parametrize("late", [1, 2])
def test_survivor_that_is_late_is_named_and_the_shrink_can_be_retried(run, late):
    def body(me):
        me.meet()
        if me.rank == 0:
            die(me)
        expect(me, PeerError, [0])
        if me.rank != late:
            expect(
                me, BootstrapError, [late], lambda: shrink(timeout=timedelta(seconds=1)), within=4
            )
        me.meet(0)
        assert shrink(timeout=timedelta(seconds=10)) == [1, 2]
        check_world(me, [1, 2])

    run(body, 3, dies=[0])


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_in_shrink(run, rank):
    run(lambda me: me.rank == rank and interrupt(me, shrink), 2)


def test_shrink_without_a_group():
    with pytest.raises(ValueError, match="no default group"):
        shrink()


@pytest.mark.parametrize("flags", ["SHRINK_DEFAULT", "SHRINK_ABORT"])
def test_torch_shrink_group_after_a_loss(run, engine, flags):
    def body(me):
        me.meet()
        if me.rank == 1:
            die(me)
        expect(me, PeerError, [1])
        dist.shrink_group([1], shrink_flags=getattr(dist.distributed_c10d, flags))
        check_world(me, [0, 2, 3])
        check_sum(dist.new_group())
        me.meet(1)
        if me.rank == 3:
            die(me)
        expect(me, PeerError, [2])
        assert shrink() == [0, 1]
        check_world(me, [0, 2])

    run(body, 4, engine=engine, dies=[1, 3])


def test_torch_shrink_group_that_fails_leaves_the_world_as_it_was(run):
    def body(me):
        if me.rank == 1:
            interrupt(me, lambda: dist.shrink_group([0]))
        me.meet()
        group = dist.new_group([1, 2])
        if me.rank != 0:
            check_sum(group)

    run(body, 3)


def test_torch_shrink_group_of_a_subgroup_leaves_the_world_alone(run, engine):
    def body(me):
        for group in [dist.new_group([1, 2, 3]) for _ in range(2)]:
            if me.rank in (1, 3):
                x = torch.tensor([me.rank])
                dist.all_reduce(x, group=dist.shrink_group([1], group))
                assert x == 4
        check_sum()
        check_sum(dist.new_group())

    run(body, 4, engine=engine)


def test_what_a_shrink_leaks(run, engine):
    size, survivors = 7, 2

    def body(me):
        footprints = []
        for victim in range(size - 1, survivors - 1, -1):
            check_sum(count=250_000)
            me.meet(*range(victim + 1, size))
            if me.rank == victim:
                die(me)
            expect(me, PeerError, [victim], lambda: check_sum(count=250_000))
            started = time.monotonic()
            shrink()
            seconds = time.monotonic() - started
            check_sum(count=250_000)
            gc.collect(0)
            footprints.append((*footprint(), seconds))
        return footprints

    footprints = run(body, size, engine=engine, dies=range(survivors, size)).values[0]
    growth = torch.tensor(footprints).diff(dim=0)[:, :3]
    print(f"\n{engine}: MB, descriptors and threads gained by each shrink: {growth.tolist()}")
    print(f"seconds: {[round(one[3], 2) for one in footprints]}")
    assert growth[:, 0].max() < 20


def test_a_negative_timeout_is_refused(run):
    def body(me):
        with pytest.raises(ValueError, match="must not be negative, but is -1 s"):
            me.init(timeout=-1)
        me.init()
        with pytest.raises(ValueError, match="must not be negative"):
            shrink(timeout=timedelta(seconds=-1))
        with pytest.raises(ValueError, match="must not be negative"):
            dist.distributed_c10d._set_pg_timeout(timedelta(seconds=-1))
        check_sum()

    run(body, init=False)


@pytest.mark.parametrize("early", [0, 1])  # Rank 0 hosts the store, and rank 1 waits for that.
def test_abort_ends_a_shrink_which_can_then_be_resumed(run, early):
    def body(me):
        if me.rank == 2:
            die(me)
        world = dist.group.WORLD
        expect(me, PeerError, [2])
        if me.rank == early:
            later(2, world.abort)
            expect(me, AbortedError, [early], shrink, within=4)
        me.meet(2)
        assert shrink() == [0, 1]
        check_sum()

    run(body, 3, dies=[2])


def test_abort_ends_torch_shrink_group(run):
    def body(me):
        group = dist.new_group()
        if me.rank == 0:
            mark(me)
            later(0.5, group.abort)
            expect(me, AbortedError, [0], lambda: dist.shrink_group([2], group))
        me.meet()
        check_sum()

    run(body, 3)
