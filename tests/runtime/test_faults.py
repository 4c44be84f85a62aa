"""Each kind of fault gives every affected rank the right error, soon."""

import fcntl
import functools
import multiprocessing
import os
import re
import signal
import socket
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch._dynamo  # DDP imports it, which would take seconds on every rank.
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from mishaps import (
    SLACK,
    all_pids,
    die,
    expect,
    init_on_store_of_rank_0,
    interrupt,
    is_stopped,
    later,
    mark,
    since_mark,
    sum_for_ever,
    wait_until,
)
from ranks import check_sum
from stores import Client
from ucc_safe import (
    AbortedError,
    BootstrapError,
    CollectiveTimeoutError,
    Error,
    MismatchError,
    PeerError,
)

# What most ranks call on x, what rank 1 calls, and what the message shows of each.
MISMATCHES = {
    "call": (dist.all_reduce, lambda x: dist.broadcast(x, 0), "all_reduce", "broadcast"),
    "size": (dist.all_reduce, lambda x: dist.all_reduce(x[:5]), "12 x", "5 x"),
    "empty": (dist.all_reduce, lambda x: dist.all_reduce(x[:0]), "12 x", "0 x"),
    "dtype": (dist.all_reduce, lambda x: dist.all_reduce(x.view(torch.int32)), "float32", "int32"),
    "operator": (dist.all_reduce, lambda x: dist.all_reduce(x, dist.ReduceOp.MAX), "sum", "max"),
    "root": (lambda x: dist.broadcast(x, 0), lambda x: dist.broadcast(x, 2), "root 0", "root 2"),
    "barrier": (dist.all_reduce, lambda x: dist.barrier(), "all_reduce", "barrier"),
}


def test_mismatch_shows_each_side_and_writes_nothing(run, engine):
    def body(me):
        for usual, odd, *sides in MISMATCHES.values():
            group = dist.new_group()
            world, dist.group.WORLD = dist.group.WORLD, group
            x = torch.full((12,), me.rank + 1.0)
            me.rank == 1 and mark(me)
            me.meet()
            call = odd if me.rank == 1 else usual
            message = expect(me, MismatchError, [1], lambda: call(x))  # noqa: B023
            assert all(side in message for side in sides), message
            assert x.eq(me.rank + 1).all()
            assert expect(me, MismatchError, [1]) == message
            dist.group.WORLD = world
        check_sum()

    run(body, 3, engine=engine)


def test_mismatch_of_a_large_call_with_a_small_one(run, engine):
    def body(me):
        x = torch.full((3 if me.rank == 2 else 3_000_000,), me.rank + 1.0)
        me.rank == 2 and mark(me)
        me.meet()
        expect(me, MismatchError, [2], dist.all_reduce(x, async_op=True).wait)
        assert x.eq(me.rank + 1).all()

    run(body, 3, engine=engine)


def test_mismatch_of_splits_names_both_ends(run, engine):
    def body(me):
        received = [2, 2, 3] if me.rank == 1 else [2, 2, 2]
        output = torch.zeros(sum(received))
        me.rank == 1 and mark(me)
        me.meet()

        def call():
            dist.all_to_all_single(output, torch.ones(6), received, [2, 2, 2])

        message = expect(me, MismatchError, [1, 2], call)
        assert "rank 2 sends 2 x float32 to rank 1, which expects 3" in message
        assert not output.any()

    run(body, 3, engine=engine)


@pytest.mark.parametrize("sent", [4, 1_000_000])
def test_mismatch_of_a_message(run, engine, sent):
    def body(me):
        x = torch.ones(sent) if me.rank == 0 else torch.zeros(9)
        me.rank == 0 and mark(me)
        me.meet()

        def send():  # A small one may return before it is matched.
            dist.send(x, 1)
            dist.barrier()

        call = send if me.rank == 0 else lambda: dist.recv(x, 0)
        message = expect(me, MismatchError, [0, 1], call)
        assert f"send of {sent} x float32" in message and "recv of 9 x float32" in message
        assert me.rank == 0 or not x.any()

    run(body, 2, engine=engine)


@pytest.mark.parametrize(("victim", "count"), [(0, 5), (2, 2_000_000)])
def test_kill_in_the_middle_of_calls(run, engine, victim, count):
    def body(me):
        me.meet()
        if me.rank == victim:
            later(0.05, die, me)
        message = expect(me, PeerError, [victim], lambda: sum_for_ever(count=count))
        expect(me, PeerError, [victim], dist.barrier)
        return message

    outcome = run(body, 3, engine=engine, dies=[victim])
    name = f"rank {victim} ({socket.gethostname()}, pid {outcome.pids[victim]})"
    assert name in outcome.values[1]


def test_kill_ends_every_kind_of_wait(run, engine):
    def body(me):
        groups = [dist.new_group() for _ in range(2)]
        x = torch.ones(2_000_000)
        me.meet()
        if me.rank == 1:
            time.sleep(0.2)
            die(me)
        future = dist.all_reduce(x.clone(), async_op=True).get_future()
        works = [dist.isend(x, 1, groups[0]), dist.irecv(x.clone(), None, groups[1])]
        with pytest.raises(RuntimeError, match=r"rank 1 \("):
            future.wait()
        for work in works:
            expect(me, PeerError, [1], work.wait)
        expect(me, PeerError, [1], dist.new_group)

    run(body, 2, engine=engine, dies=[1])


def test_kill_of_a_rank_whose_child_lives_on(run, engine):
    def body(me):
        me.meet()
        if me.rank == 1:
            if os.fork() == 0:
                time.sleep(30)
                os._exit(0)
            die(me)
        expect(me, PeerError, [1])

    run(body, 3, engine=engine, dies=[1])


def test_kill_reaches_ddp_backward(run, engine):
    def body(me):
        model = DistributedDataParallel(torch.nn.Linear(4, 4))
        loss = model(torch.ones(4)).sum()
        me.meet()
        if me.rank == 1:
            die(me)
        with pytest.raises(RuntimeError, match=r"rank 1 \(.*died"):
            loss.backward()
        assert since_mark(me) < 1 + SLACK

    run(body, 2, engine=engine, dies=[1])


def test_failed_call_never_touches_its_tensor_again(run, engine):
    def body(me):
        x = torch.ones(4_000_000)
        me.meet()
        if me.rank == 2:
            later(0.03, die, me)
        with pytest.raises(PeerError):
            while True:
                dist.all_reduce(x, dist.ReduceOp.MAX)
        x.fill_(7)
        time.sleep(0.3)
        assert x.eq(7).all()

    run(body, 3, engine=engine, dies=[2])


@pytest.mark.parametrize("destroys", [False, True], ids=["uncaught", "finally-destroy"])
def test_exception_is_quoted_with_its_place(run, engine, destroys):
    def forward():
        raise RuntimeError("expected Float, found BFloat16")

    def body(me):
        me.meet()
        if me.rank != 1:
            return expect(me, PeerError, [1])
        mark(me)
        try:
            forward()
        except RuntimeError:
            dist.destroy_process_group() if destroys else sys.excepthook(*sys.exc_info())
        os._exit(1)

    message = run(body, 3, engine=engine, dies=[1]).values[0]
    assert "RuntimeError: expected Float, found BFloat16" in message
    assert f"test_faults.py:{forward.__code__.co_firstlineno + 1} in forward" in message


def test_those_who_follow_are_not_blamed(run, engine):
    def body(me):
        me.meet()
        if me.rank == 2:
            die(me)
        if me.rank == 1:
            try:
                check_sum()
            except PeerError:
                sys.excepthook(*sys.exc_info())
                die(me)
        time.sleep(0.8)
        expect(me, PeerError, [2])

    run(body, 3, engine=engine, dies=[1, 2])


def test_new_group_tells_the_cause_behind_a_member_that_left(run):
    def body(me):
        me.meet()
        if me.rank == 0:
            die(me)
        if me.rank == 1:
            try:
                check_sum()
            except PeerError:
                return dist.destroy_process_group()
        with pytest.raises(PeerError, match=r"rank 0 \(.*died"):
            dist.new_group([1, 2])

    run(body, 3, dies=[0])


@pytest.mark.parametrize("aborted", ["default group", "subgroup"])
def test_new_group_tells_the_error_that_made_a_member_leave(run, engine, aborted):
    def body(me):
        group = dist.new_group([0, 1]) if aborted == "subgroup" else dist.group.WORLD
        me.meet()
        if me.rank == 1:
            mark(me)
            group.abort()
            try:
                check_sum(group)
            except AbortedError:
                return dist.destroy_process_group()
        kind = PeerError if aborted == "subgroup" else AbortedError
        message = expect(me, kind, [1], dist.new_group)
        assert "left the job" in message and "rank 1 aborted the group" in message

    run(body, 3, engine=engine)


def test_new_group_with_a_member_that_has_left_and_lives_on(run, engine):
    def body(me):
        me.meet()
        if me.rank == 1:
            mark(me)
            return dist.destroy_process_group()
        assert "left the job" in expect(me, PeerError, [1], dist.new_group)

    run(body, engine=engine)


def test_new_group_does_not_blame_an_outsider_that_finished(run):
    def body(me):
        if me.rank == 0:
            dist.destroy_process_group()
        me.meet()
        if me.rank == 1:
            mark(me)
            dist.destroy_process_group()
        me.meet()
        if me.rank == 2:
            expect(me, PeerError, [1], lambda: dist.new_group([1, 2]))

    run(body, 3)


@pytest.mark.parametrize("members", [[0, 1], [0, 1, 2]])
def test_new_group_tells_of_the_early_leaver_that_a_member_missed(run, engine, members):
    def body(me):
        if me.rank == 2:
            dist.destroy_process_group()
        elif me.rank == 1:
            with pytest.raises(PeerError):
                dist.recv(torch.ones(1), 2)
            dist.destroy_process_group()
        me.meet()
        if me.rank == 0:
            with pytest.raises(PeerError, match=r"rank 2 \(.*\) left") as caught:
                dist.new_group(members)
            assert caught.value.ranks.count(2) == 1

    run(body, 3, engine=engine)


def test_new_group_when_a_frozen_outsider_holds_the_lock_of_a_file_store(run):
    def body(me):
        pids = all_pids(me)
        if me.rank == 2:
            fcntl.flock(os.open(me.folder / "store", os.O_RDWR), fcntl.LOCK_EX)
            die(me, signal.SIGSTOP)
        wait_until(lambda: is_stopped(pids[2]))
        assert "lock" in expect(me, PeerError, [2], lambda: dist.new_group([0, 1]), within=2.5)

    run(body, 3, env={"UCC_SAFE_PEER_TIMEOUT": "1.5"}, dies=[2], limit=15)


@pytest.mark.parametrize("has_left", [False, True], ids=["in the job", "after leaving it"])
def test_new_group_when_the_host_of_the_store_is_frozen(run, has_left):
    def body(me):
        store = init_on_store_of_rank_0(me)
        pids = all_pids(me)
        if me.rank == 0:
            if has_left:
                dist.destroy_process_group()
            die(me, signal.SIGSTOP)
        wait_until(lambda: is_stopped(pids[0]))
        assert "store" in expect(me, Error, [0], lambda: dist.new_group([1, 2]), within=2.5)
        del store

    run(body, 3, env={"UCC_SAFE_PEER_TIMEOUT": "1.5"}, init=False, dies=[0], limit=15)


def test_init_when_the_store_hangs_before_one_rank_has_heard_the_roll_call(run):
    class Hanging(Client):
        has_answered = False

        def set(self, key, value):
            self.has_answered = True
            super().set(key, value)

        def check(self, keys):
            if self.me.rank == 2 and self.has_answered:
                time.sleep(0.5)
                mark(self.me)
            while (self.me.folder / "fault").exists():
                time.sleep(1)
            return self.store.check(keys)

    def body(me):
        store = Hanging(dist.FileStore(str(me.folder / "store"), -1))
        store.me = me
        return expect(me, BootstrapError, [0], lambda: me.init(store=store), within=4)

    outcome = run(body, 3, env={"UCC_SAFE_PEER_TIMEOUT": "2"}, init=False, dies=[0, 2])
    assert "the store does not answer" in outcome.values[1]


def test_frozen_rank(run, engine):
    def body(me):
        me.meet()
        if me.rank == 1:
            later(0.02, die, me, signal.SIGSTOP)
        assert "silent for 1.5 s" in expect(me, PeerError, [1], sum_for_ever, within=2.5)
        assert since_mark(me) > 1.4

    run(body, 3, engine=engine, env={"UCC_SAFE_PEER_TIMEOUT": "1.5"}, dies=[1])


def test_rank_that_left_while_needed(run, engine):
    def body(me):
        pair = dist.new_group([0, 1])
        check_sum()
        me.meet()
        if me.rank == 1:
            mark(me)
            return dist.destroy_process_group()
        if me.rank == 0:
            assert "left" in expect(me, PeerError, [1], lambda: dist.recv(torch.ones(1), 1, pair))
        assert "left the group after call 1" in expect(me, PeerError, [1])

    run(body, 3, engine=engine)


def test_rank_that_never_calls(run, engine):
    def load_the_next_batch(me):
        me.meet()

    def body(me):
        group = dist.new_group(timeout=timedelta(seconds=2))
        dist.broadcast(torch.ones(7), 0, group)
        me.rank == 2 and mark(me)
        me.meet()
        if me.rank == 2:
            load_the_next_batch(me)
            # What the others sent before they gave up may still complete one call.
            return expect(me, CollectiveTimeoutError, [2], lambda: sum_for_ever(group), within=5)
        message = expect(me, CollectiveTimeoutError, [2], lambda: check_sum(group), within=4)
        assert since_mark(me) > 1.9
        me.meet()
        return message

    outcome = run(body, 3, engine=engine, env={"UCC_SAFE_STALL_WARNING": "0.5"})
    for message, output in zip(outcome.values[:2], outcome.outputs, strict=False):
        assert output.count("has waited") == 1
        for text in (message, output):
            assert "rank 2 did not make the call" in text
            assert "last called broadcast" in text and "load_the_next_batch" in text


def test_stack_of_a_rank_that_holds_the_gil(run):
    def runaway_match():
        re.match(r"(a+)+$", "a" * 60 + "b")

    def body(me):
        me.init(timeout=2)
        me.rank == 1 and mark(me)
        me.meet()
        if me.rank == 1:
            runaway_match()
        assert "runaway_match" in expect(me, CollectiveTimeoutError, [1], within=4)

    run(body, 2, init=False, dies=[1])


def test_rank_that_never_reaches_init(run):
    def body(me):
        me.rank == 1 and mark(me)
        me.meet()
        if me.rank != 1:
            expect(me, BootstrapError, [1], lambda: me.init(timeout=2), within=4)

    run(body, 3, init=False)


def ddp_backward():
    model = DistributedDataParallel(torch.nn.Linear(4, 4), init_sync=False)
    return lambda: model(torch.ones(4)).sum().backward()


# Each prepares a wait that only a second rank could end.
WAITS = {
    "call": lambda: check_sum,
    "work": lambda: dist.barrier(async_op=True).wait,
    "recv": lambda: lambda: dist.recv(torch.ones(1), 1),
    "new_group": lambda: dist.new_group,
    "future": lambda: dist.all_reduce(torch.ones(1), async_op=True).get_future().wait,
    "ddp": ddp_backward,
}


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c(run, wait, request):
    if wait == "ddp" and torch.__version__.startswith("2.11"):
        reason = "this torch unwinds backward() without running a signal's handler"
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))

    def body(me):
        if me.rank == 0:
            interrupt(me, WAITS[wait]())
            dist.destroy_process_group()

    run(body, 2, limit=10)


def test_ctrl_c_is_told_to_the_others(run, engine):
    def body(me):
        if me.rank == 0:
            interrupt(me, check_sum)
        elif me.rank == 1:
            assert "interrupted" in expect(me, AbortedError, [0])

    run(body, 3, engine=engine)


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_in_init(run, rank):
    run(lambda me: me.rank == rank and interrupt(me, me.init), 2, init=False)


def test_abort_from_another_thread(run, engine):
    def body(me):
        world = dist.group.WORLD
        if me.rank == 0:
            later(0.2, lambda: (mark(me), world.abort()))
        if me.rank != 2:
            assert "rank 0 aborted" in expect(me, AbortedError, [0])
            dist.destroy_process_group()

    run(body, 3, engine=engine)


def test_destroy_with_work_that_cannot_finish(run):
    """One wait for all groups, and not one for each."""

    def body(me):
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group()]
        if me.rank == 0:
            for one in groups:
                one.set_timeout(timedelta(seconds=3))
            works = [dist.all_reduce(torch.ones(3), group=one, async_op=True) for one in groups]
            mark(me)
            dist.destroy_process_group()
            for work in works:
                expect(me, CollectiveTimeoutError, [1], work.wait, within=4)

    run(body, 2)


def test_destroy_does_not_wait_for_a_frozen_rank(run, engine):
    def body(me):
        check_sum()
        me.meet()
        if me.rank == 1:
            die(me, signal.SIGSTOP)
        wait_until((me.folder / "fault").exists)
        time.sleep(0.05)
        dist.destroy_process_group()
        assert since_mark(me) < 1 + SLACK

    run(body, 3, engine=engine, dies=[1])


def test_abort_ends_a_new_group_and_not_the_next(run):
    def body(me):
        me.meet()
        if me.rank == 0:
            mark(me)
            later(1, dist.group.WORLD.abort)
        if me.rank < 2:  # Rank 2 never comes.
            message = expect(me, AbortedError, [0], dist.new_group, within=2)
            assert "rank 0 was stopped by abort()" in message
            check_sum(dist.new_group([0, 1], use_local_synchronization=True))
        me.meet()

    run(body, 3)


def test_destroying_the_world_ends_a_new_group(run):
    def body(me):
        if me.rank == 0:
            mark(me)
            later(0.3, dist.destroy_process_group)
            expect(me, AbortedError, [0], dist.new_group)
        me.meet()

    run(body)


def test_a_short_timeout_counts_behind_a_stalled_call(run):
    def body(me):
        if me.rank == 0:
            dist.all_reduce(torch.ones(4), async_op=True)
            mark(me)
            barrier = functools.partial(dist.monitored_barrier, timeout=timedelta(seconds=1))
            message = expect(me, CollectiveTimeoutError, [1], barrier, within=2)
            assert since_mark(me) >= 1 and "barrier (call 2)" in message
        me.meet()

    run(body)


def test_a_forked_child_cannot_wait_for_a_call_and_leaves_the_store_alone(run):
    def in_child(work):
        for wait in (work.wait, work.is_completed, work.get_future, work.get_future_result):
            with pytest.raises(Error, match="forked child"):
                wait()
        dist.destroy_process_group()

    def body(me):
        work = dist.irecv(received := torch.zeros(1), 1 - me.rank)
        child = multiprocessing.get_context("fork").Process(target=in_child, args=[work])
        child.start()
        child.join()
        assert child.exitcode == 0
        me.meet()
        check_sum(dist.new_group())
        dist.send(torch.ones(1), 1 - me.rank)
        work.wait()
        assert received == 1

    run(body)
