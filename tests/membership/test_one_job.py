"""At most one part of a job goes on, unless the others are known to be dead."""

import os
import signal
import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist

import ucc_safe
from hosts import hosts_fixture  # noqa: F401
from mishaps import die, sum_for_ever
from ranks import check_sum

IMPATIENT = {"UCC_SAFE_PEER_TIMEOUT": "2"}


def attempt(shrink):
    try:
        shrink()
    except ucc_safe.Error:
        return None
    check_sum()
    return dist.get_world_size()


def shrink_group_to_own_host(me):
    return dist.shrink_group([rank for rank in range(me.size) if rank // 2 != me.rank // 2])


@pytest.mark.parametrize("how", ["shrink", "shrink_group"])
def test_behind_a_rejecting_firewall_only_the_majority_goes_on(run, hosts, how):
    cluster = hosts(2)

    def body(me):
        cluster[me.rank // 2].enter()
        me.init()
        check_sum()
        me.meet()
        if me.rank % 2 == 0:
            cluster[me.rank // 2].reject("iifname eth0")
        with pytest.raises(ucc_safe.PeerError):
            sum_for_ever()
        me.meet()
        return attempt(ucc_safe.shrink if how == "shrink" else lambda: shrink_group_to_own_host(me))

    assert run(body, 3, init=False, env=IMPATIENT).values == [2, 2, None]


def test_a_moment_of_resets_loses_nobody(run, hosts):
    cluster = hosts(2)

    def body(me):
        cluster[me.rank].enter()
        me.init()
        me.meet()
        if me.rank == 0:
            cluster[0].reject("iifname eth0")
            time.sleep(0.9)  # Two heartbeats.
            cluster[0].command("nft", "flush", "ruleset")
        me.meet()
        time.sleep(0.5)
        check_sum(dist.new_group())
        return ucc_safe.status()["error"]

    assert run(body, init=False).values == [None, None]


def test_a_killed_rank_alone_on_its_host_is_dead(run, hosts):
    cluster = hosts(2)

    def body(me):
        cluster[me.rank].enter()
        me.init()
        check_sum()
        me.meet()
        if me.rank == 1:
            die(me)
        with pytest.raises(ucc_safe.PeerError, match="died"):
            sum_for_ever()
        return ucc_safe.shrink()  # One of two is no majority.

    assert run(body, init=False, dies=(1,)).values[0] == [0]


def test_a_rank_that_wakes_after_the_others_have_gone_on_and_ended_is_refused(run):
    def body(me):
        pids = [None] * me.size
        dist.all_gather_object(pids, os.getpid())
        me.meet()
        if me.rank == 2:
            die(me, signal.SIGSTOP)
        with pytest.raises(ucc_safe.PeerError):
            sum_for_ever()
        size = attempt(lambda: ucc_safe.shrink(timeout=timedelta(seconds=10)))
        if me.rank < 2:
            me.meet(2)
            if me.rank == 0:
                os.kill(pids[2], signal.SIGCONT)
            die(me)
        return size

    assert run(body, 3, env=IMPATIENT, dies=(0, 1)).values[2] is None


def test_two_threads_share_one_shrink(run):
    def body(me):
        me.meet()
        if me.rank == 2:
            die(me)
        with pytest.raises(ucc_safe.PeerError):
            sum_for_ever()
        results = []
        threads = [
            threading.Thread(target=lambda: results.append(ucc_safe.shrink()))
            for _ in range(2 - me.rank)
        ]
        time.sleep(0.5 * me.rank)
        for act in (threading.Thread.start, threading.Thread.join):
            for thread in threads:
                act(thread)
        check_sum()
        return results

    assert run(body, 3, dies=(2,)).values[:2] == [[[0, 1]] * 2, [[0, 1]]]


def test_a_rank_that_shrink_group_excluded_cannot_go_on_alone(run):
    def body(me):
        if me.rank < 2:
            dist.shrink_group([2])
            dist.destroy_process_group()
            return me.meet()
        me.meet()
        with pytest.raises(ucc_safe.PeerError, match="excluded"):
            ucc_safe.shrink()

    run(body, 3)
