"""grow() and join()."""

import importlib.metadata
import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from mishaps import SLACK, die, expect, interrupt, later, mark, since_mark, wait_until
from ranks import check_sum
from ucc_safe import BootstrapError, MismatchError, PeerError, _backend, grow, join, shrink, status
from ucc_safe._timed_store import TimedStore
from ucc_safe._waiting_list import await_plan

IMPATIENT = {"UCC_SAFE_PEER_TIMEOUT": "1.5"}


def start(me, members):
    """The first ranks make a job. Returns the store at which the others wait."""
    if me.rank < members:
        me.init(world_size=members)
    me.meet()
    return dist.FileStore(str(me.folder / "newcomers"), -1)


def has_request(store, number=0):
    return store.check([f"ucc_safe/join/1/{number}/request"])


def before(owner, name, action):
    """Runs `action` at the start of this process's next call of `owner.name`."""
    original = getattr(owner, name)

    def once(*args, **kwargs):
        setattr(owner, name, original)
        action()
        return original(*args, **kwargs)

    setattr(owner, name, once)


def at_decision(action):
    original = TimedStore.compare_set

    def compare_set(self, key, *values):
        if key == "decision":
            action()
        return original(self, key, *values)

    TimedStore.compare_set = compare_set


@pytest.mark.parametrize("members", [1, 2])
def test_two_newcomers_join(run, engine, members):
    def body(me):
        store = start(me, members)
        former = grow(store, wait_for=2) if me.rank < members else join(store)
        assert former == [*range(members), None, None]
        assert me.rank >= members or dist.get_rank() == me.rank
        assert status()["engines"]["cpu"] == [engine]
        check_sum(count=100_000)
        check_sum(dist.new_group())

    assert not any(run(body, members + 2, engine=engine, init=False).outputs)


def test_a_dtensor_is_right_after_its_ranks_have_moved_in_an_equal_mesh(run):
    def redistribute():
        whole, mesh = torch.arange(15.0).view(5, 3), init_device_mesh("cpu", (2, 2))
        uneven = distribute_tensor(whole, mesh, [Shard(0), Shard(0)])
        half = uneven.redistribute(placements=[Shard(0), Replicate()]).to_local()
        assert torch.equal(half, whole.chunk(2)[dist.get_rank() // 2])

    def body(me):
        store = start(me, 4)
        if me.rank < 4:
            redistribute()
        me.meet()
        if me.rank == 1:
            die(me)
        if me.rank == 4:
            join(store)
        else:
            shrink()
            assert grow(store, wait_for=1) == [0, 1, 2, None]
        redistribute()

    run(body, 5, init=False, dies=[1])


def test_with_too_few_waiting_nothing_changes(run):
    def body(me):
        store = start(me, 2)
        if me.rank == 2:
            return join(store)
        old = dist.new_group()
        wait_until(lambda: has_request(store))
        with pytest.raises(BootstrapError, match="fewer than 2 newcomers came within"):
            grow(store, wait_for=2, timeout=timedelta(seconds=0.2))
        check_sum(old)
        return grow(store, wait_for=1)

    assert run(body, 3, init=False).values == [[0, 1, None]] * 3


def test_a_newcomer_that_gave_up_is_not_admitted(run):
    def body(me):
        store = start(me, 2)
        if me.rank == 2:
            with pytest.raises(BootstrapError, match="no job has admitted"):
                join(store, timeout=timedelta(seconds=0.1))
            interrupt(me, lambda: join(store))
        me.meet()
        assert me.rank == 2 or grow(store) == [0, 1]

    run(body, 3, init=False)


@pytest.mark.parametrize("what", ["UCC_SAFE_CHECKS", "the version of ucc_safe"])
def test_a_newcomer_that_differs_is_refused_by_name(run, what):
    def body(me):
        store = start(me, 2)
        if me.rank == 2:
            if what == "UCC_SAFE_CHECKS":
                os.environ[what] = "0"
            else:
                importlib.metadata.version = lambda _: "0"
            with pytest.raises(BootstrapError, match=f"pid {os.getpid()}.*{what} is '0' there"):
                join(store)
        else:
            wait_until(lambda: has_request(store))
            assert grow(store) == [0, 1]
            check_sum()

    outcome = run(body, 3, init=False)
    assert f"pid {outcome.pids[2]}" in outcome.outputs[0] and what in outcome.outputs[0]


@pytest.mark.parametrize("text", [b"\xff", b"[]", b'{"process":"","worker":"x","must_match":{}}'])
def test_a_malformed_request_is_passed_over(run, text):
    def body(me):
        store = start(me, 1)
        store.set("ucc_safe/join/1/0/request", text)
        return grow(store, wait_for=1) if me.rank == 0 else join(store)

    assert run(body, 2, init=False).values == [[0, None]] * 2


@pytest.mark.parametrize("worker_id", ["-1", "9" * 5000], ids=["negative", "long"])
def test_a_newcomer_with_a_bad_worker_id_is_refused(run, worker_id):
    def body(me):
        store = start(me, 1)
        if me.rank == 1:
            with pytest.raises(BootstrapError, match="the request is malformed"):
                await_plan(store, worker_id, timedelta(seconds=20))
        else:
            wait_until(lambda: has_request(store))
            assert grow(store) == [0]

    run(body, 2, init=False)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_newcomer_lost_after_it_was_picked_leaves_all_groups_as_they_were(run, number):
    def body(me):
        store = start(me, 2)
        if me.rank == 2:
            before(_backend, "create_standalone", lambda: die(me, number))
            join(store)
        old = dist.new_group()
        while not (me.folder / "fault").exists() or not grow(store):
            assert grow(store) == [0, 1]
        check_sum(old)

    run(body, 3, env=IMPATIENT, init=False, dies=[2])


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize("moment", ["waiting", "handshake", "decision"])
def test_a_member_lost_during_the_call(run, victim, moment):
    def body(me):
        store = start(me, 3)
        if me.rank == victim:
            if moment == "waiting":
                later(0.1, die, me)
            elif moment == "handshake":
                before(_backend, "create_standalone", lambda: die(me))
            else:
                at_decision(lambda: die(me))
        if me.rank == 3 and moment == "waiting":
            wait_until((me.folder / "fault").exists)
        former = grow(store, wait_for=1) if me.rank < 3 else join(store)
        assert len(former) == dist.get_world_size() == 3 and former[2] is None
        assert me.rank == 3 or former[:2] == [1 - victim, 2]
        check_sum()

    run(body, 4, env=IMPATIENT, init=False, dies=[victim])


def test_a_member_that_misses_the_decision_cannot_go_on_as_a_second_job(run):
    def fail():
        raise dist.DistStoreError("cut off")

    def body(me):
        store = start(me, 2)
        if me.rank == 1:
            at_decision(fail)
            with pytest.raises(BootstrapError, match="leaves the job"):
                grow(store, wait_for=1)
            with pytest.raises(ValueError, match="no default group"):
                shrink()
            return None
        former = grow(store, wait_for=1) if me.rank == 0 else join(store)
        check_sum()
        return former

    assert run(body, 3, env=IMPATIENT, init=False).values == [[0, None], None, [0, None]]


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_the_job_goes_on_without_the_store(run, number):
    def body(me):
        start(me, 2)
        if me.rank == 2:
            store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
            (me.folder / "port").write_text(str(store.port))
        me.meet()
        store = (
            store
            if me.rank == 2
            else dist.TCPStore("127.0.0.1", int((me.folder / "port").read_text()))
        )
        me.meet()
        if me.rank == 2:
            die(me, number)
        time.sleep(0.2)
        for _ in range(100):
            assert grow(store) == [0, 1]

    assert run(body, 3, init=False, dies=[2], limit=20).outputs[0].count("does not answer") == 1


def test_a_store_that_hangs_is_not_called_again_until_it_answers():
    class Hanging:
        def add(self, key, amount):
            amounts.append(amount)
            answers.wait(20)
            return amount

    amounts, answers = [], threading.Event()
    store = TimedStore(Hanging(), 0.5)
    for amount in (1, 2):
        with pytest.raises(dist.DistStoreError, match=r"did not answer within 0\.5 s"):
            store.add("key", amount)
    answers.set()
    wait_until(store._last_call.done)
    assert store.add("key", 3) == 3 and amounts == [1, 3]


def test_names_of_groups_never_repeat(run):
    def body(me):
        store, names = start(me, 2), []
        for newcomer in (2, 3):
            if me.rank <= newcomer:
                join(store) if me.rank == newcomer else grow(store, wait_for=1)
                names += [dist.group.WORLD.group_name, dist.new_group().group_name]
                dist.barrier()
                if me.rank == newcomer:
                    die(me)
                expect(me, PeerError, [2])
                shrink()
                names += [dist.group.WORLD.group_name, dist.new_group().group_name]
            me.meet(*range(2, newcomer + 1))
        assert len(set(names)) == len(names) == 8

    run(body, 4, init=False, dies=[2, 3])


def test_bad_arguments(run):
    def body(me):
        store = dist.HashStore()
        for call, kind, text in [
            (lambda: grow(), TypeError, "store must be"),
            (lambda: grow(store, -1), ValueError, "wait_for"),
            (lambda: grow(store, timeout=3), TypeError, "timedelta"),
            (lambda: join(store), ValueError, "exists already"),
        ]:
            with pytest.raises(kind, match=text):
                call()
        dist.all_reduce(torch.ones(1))

    run(body, 1)


def test_a_bad_device_is_refused_before_the_job_hears_of_the_newcomer(run):
    def body(me):
        store = dist.HashStore()
        for device in (torch.device("cpu"), torch.device("cpu", 0), torch.device("cuda"), 99):
            with pytest.raises(ValueError, match="device_id must be"):
                join(store, device_id=device)
        assert not has_request(store)

    run(body, 1, init=False)


@pytest.mark.parametrize("kind", [OSError, KeyboardInterrupt])
def test_a_newcomer_that_raises_after_the_decision_leaves_at_once(run, kind):
    def body(me):
        def fail():
            mark(me)
            raise kind

        store = start(me, 2)
        if me.rank == 2:
            before(dist, "init_process_group", fail)
            with pytest.raises(kind) as _kept:
                join(store)
        else:
            assert grow(store, wait_for=1) == [0, 1] and since_mark(me) < 1 + SLACK
            check_sum()
        me.meet()

    run(body, 3, init=False)


def test_join_raises_a_bootstrap_error_when_the_store_goes(run):
    def body(me):
        host = [dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)]
        store = dist.TCPStore("127.0.0.1", host[0].port)
        later(0.2, host.clear)
        with pytest.raises(BootstrapError, match="cannot join: the store has failed"):
            join(store)

    run(body, 1, init=False)


def test_grow_is_not_paired_with_a_call_of_the_program(run):
    def body(me):
        with pytest.raises(MismatchError):
            dist.all_reduce(torch.tensor([0, 10])) if me.rank else grow(dist.HashStore())

    run(body)
