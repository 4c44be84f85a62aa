"""Deadlocks end in seconds, and waits that can still end do not."""

import json
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from mishaps import expect, later, mark
from ranks import check_sum
from ucc_safe import BootstrapError, CollectiveTimeoutError, _registration
from ucc_safe.explain import explain

SOON = 5
LATE = 4.5  # A certain deadlock has been raised by then.


def start(me):
    signal.setitimer(signal.ITIMER_REAL, 0)  # The harness's alarm could end any wait.
    me.rank == 0 and mark(me)
    me.meet()


def expect_deadlock(me, ranks, call):
    return expect(me, CollectiveTimeoutError, ranks, call, within=SOON)


def recv(peer, group=None, tag=0):
    dist.recv(torch.zeros(4), peer, group, tag)


def send(peer, group=None, tag=0):
    dist.send(torch.ones(4), peer, group, tag)


def test_groups_in_opposite_order(run, engine):
    def body(me):
        groups = [dist.new_group([0, 1], group_desc=name) for name in ("rows", "columns")]
        start(me)
        if me.rank == 2:  # It waits behind the cycle.
            return expect_deadlock(me, [0, 1], lambda: recv(0))
        return expect_deadlock(me, [0, 1], lambda: check_sum(groups[me.rank]))

    for message in run(body, 3, engine=engine).values:
        assert "deadlock: ranks 0 and 1 wait for each other" in message
        assert 'rank 0 waits for rank 1 in all_reduce (call 1) of group "rows"' in message
        assert 'rank 1 waits for rank 0 in all_reduce (call 1) of group "columns"' in message
        assert "called at ranks.py:" in message


def test_several_deadlocks_beside_a_healthy_rank(run):
    def body(me):
        pairs = [dist.new_group([rank, rank + 1]) for rank in (0, 2, 4, 6)]
        pair, peer = pairs[me.rank // 2], me.rank ^ 1
        dist.recv(torch.zeros(4), peer, pair) if me.rank % 2 else send(peer, pair)
        start(me)
        calls = [
            lambda: send(peer, pair),
            lambda: recv(None, pair),
            lambda: (recv if me.rank % 2 else send)(peer, pair, tag=me.rank),
        ]
        if me.rank < 6:
            expect_deadlock(me, sorted([me.rank, peer]), calls[me.rank // 2])
        if me.rank != 6:
            me.meet(6)
        if me.rank >= 6:
            check_sum(pair)

    run(body, 8)


def test_new_group_against_a_collective(run):
    def body(me):
        start(me)
        return expect_deadlock(me, [0, 1], dist.new_group if me.rank else check_sum)

    assert "rank 1 waits for rank 0 in new_group" in run(body).values[0]


def test_a_deadlock_is_raised_once_the_last_other_thread_has_ended(run):
    def body(me):
        start(me)
        later(3, mark, me)
        expect_deadlock(me, [0, 1], lambda: recv(1 - me.rank))

    for output in run(body).outputs:
        assert output.count("possible deadlock") == 1 and "has other threads (Thread-" in output


def by_a_thread(me, group):
    later(LATE, send, 1)
    recv(1)


def by_a_callback(me, group):
    future = dist.all_reduce(torch.ones(1), group=group, async_op=True).get_future()
    future.then(lambda _: send(1))
    recv(1)


def by_an_expiring_wait(me, group):
    work = dist.irecv(torch.zeros(4), 1)
    with pytest.raises(CollectiveTimeoutError, match="the call goes on"):
        work.wait(timedelta(seconds=LATE))
    send(1)
    work.wait()


def by_a_result_callback(me, group):
    work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
    work.get_future_result().add_done_callback(lambda _: send(1))
    recv(1)


def by_a_short_timeout(me, group):
    with pytest.raises(CollectiveTimeoutError, match="reached its timeout"):
        check_sum(group)
    send(1)
    recv(1)


def by_an_alarm(me, group):
    signal.signal(signal.SIGALRM, lambda *_: send(1))
    signal.setitimer(signal.ITIMER_REAL, LATE)
    recv(1)


def by_a_slow_signal_handler(me, group):
    signal.signal(signal.SIGUSR1, lambda *_: (time.sleep(LATE), send(1)))
    later(0.3, signal.pthread_kill, threading.get_ident(), signal.SIGUSR1)
    recv(1)


# For each way in which rank 0 may yet send: the members and the options of the group that it uses.
RESCUES = {
    "thread": (by_a_thread, [0], {}),
    "callback": (by_a_callback, [0, 2], {}),
    "gloo's callback": (by_a_callback, [0, 2], {"backend": "gloo"}),
    "result's callback": (by_a_result_callback, [0, 2], {}),
    "expiring wait": (by_an_expiring_wait, [0], {}),
    "short timeout": (by_a_short_timeout, [0, 1], {"timeout": timedelta(seconds=LATE)}),
    "alarm": (by_an_alarm, [0], {}),
    "signal handler": (by_a_slow_signal_handler, [0], {}),
}


@pytest.mark.parametrize("name", RESCUES)
def test_a_cycle_that_can_still_end_is_no_error(run, name):
    rescue, members, options = RESCUES[name]

    def body(me):
        group = dist.new_group(members, **options)
        start(me)
        if me.rank == 0:
            rescue(me, group)
        elif me.rank == 1:
            recv(0)
            send(0)
        elif 2 in members:
            time.sleep(LATE)
            dist.all_reduce(torch.ones(1), group=group)

    run(body, 3, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_long_waits_without_a_cycle_are_silent(run):
    """Rank 3 is late. It has posted and polled calls, and has a thread that listens to rank 0."""

    def body(me):
        first, second = dist.new_group([2, 3]), dist.new_group([2, 3])
        start(me)
        if me.rank == 3:
            listener = threading.Thread(target=recv, args=(0, None, 7))
            listener.start()
            time.sleep(1)
        check_sum()
        if me.rank == 0:
            recv(None)
            recv(None)
            send(3, tag=7)
        elif me.rank == 1:
            recv(2)
            send(0)
        elif me.rank == 2:
            check_sum(first)
            dist.barrier(second)
            send(1)
        else:
            posted = dist.barrier(second, async_op=True)
            assert not dist.irecv(torch.zeros(1), 0, tag=8).is_completed()
            time.sleep(LATE)
            check_sum(first)
            posted.wait()
            send(0)
            listener.join()

    assert run(body, 4).outputs == [""] * 4


@pytest.mark.parametrize(("wait", "lag"), [("blocking", 0), ("future", 0), ("blocking", 0.5)])
def test_a_possible_deadlock_warns_and_is_named_in_the_timeout(run, wait, lag, tmp_path):
    def body(me):
        timeout = timedelta(seconds=LATE)
        groups = [dist.new_group(group_desc=name, timeout=timeout) for name in ("tp", "dp")]
        start(me)
        time.sleep(lag * me.rank)  # Rank 0 then times out first, which breaks the cycle.
        work = dist.all_reduce(torch.ones(1), group=groups[me.rank], async_op=True)
        with pytest.raises(RuntimeError) as caught:
            (work if wait == "blocking" else work.get_future()).wait()
        dist.barrier()
        return str(caught.value)

    outcome = run(body, env={"UCC_SAFE_REPORT_DIR": str(tmp_path / "reports")})
    for message, output in zip(outcome.values, outcome.outputs, strict=True):
        assert "reached its timeout" in message and output.count("warning") == 1
        for text in (message, output):
            assert "deadlock: ranks 0 and 1 wait for each other" in text
            assert '"tp"' in text and '"dp"' in text
    assert "deadlock" in explain([tmp_path / "reports"]).text


def test_a_stall_blames_the_end_of_the_chain_and_leaves_reports_while_it_lasts(run, tmp_path):
    reports = tmp_path / "reports"

    def load_batch():
        while len(list(reports.glob("*.json"))) < 2:
            time.sleep(0.01)
        return [json.loads(path.read_text()) for path in reports.glob("*.json")], explain([reports])

    def body(me):
        pairs = dist.new_group([0, 1]), dist.new_group([1, 2])
        start(me)
        result = load_batch() if me.rank == 2 else None
        me.rank > 0 and check_sum(pairs[1])
        me.rank < 2 and check_sum(pairs[0])
        while any(reports.iterdir()):
            time.sleep(0.01)
        return result

    env = {"UCC_SAFE_STALL_WARNING": "1", "UCC_SAFE_REPORT_DIR": str(reports)}
    outcome = run(body, 3, env=env, limit=20)
    assert "rank 2 is at the end of a chain of waits" in outcome.outputs[0]
    assert "rank 1 waits for rank 2 in all_reduce" in outcome.outputs[0]
    assert all("in load_batch" in output for output in outcome.outputs[:2])
    written, explanation = outcome.values[2]
    assert [report["failure"]["ranks"] for report in written] == [[2], [2]]
    assert explanation.text.startswith("Rank 2 (")


def test_a_timeout_blames_a_frozen_rank_at_the_end_of_the_chain(run):
    def body(me):
        first = dist.new_group([0, 1], timeout=timedelta(seconds=2))
        rest = dist.new_group(list(range(1, 6)))
        start(me)
        if me.rank == 4:  # Answers would pass through it.
            signal.raise_signal(signal.SIGSTOP)
        elif me.rank > 0:
            check_sum(rest)
        assert "does not answer" in expect(
            me, CollectiveTimeoutError, [4], lambda: check_sum(first), within=4
        )

    run(body, 6, dies=range(1, 6))


def test_the_setting_caps_every_timeout(run):
    def body(me):
        groups = [dist.new_group(), dist.new_group(timeout=timedelta(seconds=1))]
        dist.distributed_c10d._set_pg_timeout(timedelta(hours=1))
        start(me)
        if me.rank == 0:
            works = [dist.barrier(group, async_op=True) for group in [*groups, None]]
            for work, seconds in zip(works, (2, 1, 2), strict=True):
                message = expect(me, CollectiveTimeoutError, [1], work.wait, within=3)
                assert f"after {seconds} s" in message

    run(body, env={"UCC_SAFE_TIMEOUT": "2"})


def test_a_member_that_passed_other_members_to_new_group(run):
    def body(me):
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        start(me)
        if me.rank == 0:
            return expect(me, BootstrapError, [1], lambda: dist.new_group([0, 1]), within=SOON)
        dist.new_group([0, 2] if me.rank == 1 else [0, 1])

    message = run(body, 3).values[0]
    assert "rank 1:      new_group of ranks 0 and 2" in message


def test_a_group_that_torch_names_differently(run):
    def body(me):
        threading.Thread(target=time.sleep, args=(60,), daemon=True).start()
        dist.new_group([1], use_local_synchronization=True)
        start(me)
        return expect_deadlock(me, [0, 1], lambda: dist.new_group(use_local_synchronization=True))

    assert all("different names" in message for message in run(body).values)


def test_a_rank_that_is_late_to_new_group_is_waited_for(run):
    def body(me):
        start(me)
        time.sleep(LATE * (me.rank == 1))
        groups = [dist.new_group(members) for members in ([0, 1], [1, 2], [0, 2])]
        for group in groups:
            group == dist.GroupMember.NON_GROUP_MEMBER or check_sum(group)

    assert run(body, 3).outputs == [""] * 3


def test_a_new_group_that_will_time_out_is_no_deadlock(run):
    def body(me):
        if me.rank == 0:
            with pytest.raises(BootstrapError):
                dist.new_group([0, 1], timeout=timedelta(seconds=4))
        dist.all_reduce(x := torch.ones(1))
        return x.item()

    assert run(body).values == [2, 2]


@pytest.mark.parametrize("leave", [dist.destroy_process_group, _registration.at_exit])
def test_a_rank_that_leaves_with_an_unmatched_recv_is_in_a_deadlock(run, leave):
    def body(me):
        start(me)
        if me.rank == 0:
            dist.irecv(torch.zeros(1), 1)
            return leave()
        assert "rank 0 waits for rank 1 in recv" in expect_deadlock(me, [0, 1], check_sum)

    run(body)
