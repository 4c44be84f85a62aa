"""How costs grow with hosts and ranks. `pytest -s` prints the figures."""

import itertools
import os
import signal
import statistics
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from hosts import hosts_fixture  # noqa: F401
from ranks import check_sum

pytestmark = pytest.mark.slow

CALLS = 20


def packets_sent():
    """By this host, with data. Bare acknowledgements depend on how long ranks wait for a core."""
    names, values = Path("/proc/self/net/netstat").read_text().splitlines()[:2]
    return int(values.split()[names.split().index("TCPOrigDataSent")])


def packets_per_call(count):
    """The median leaves out new connections and the failure detector's heartbeats."""
    totals = []
    for _ in range(CALLS):
        check_sum(count=count)
        totals.append(packets_sent())
    return statistics.median(after - before for before, after in itertools.pairwise(totals))


def measure(me):
    inherited = len(os.listdir("/proc/self/fd"))
    me.meet()
    started = time.monotonic()
    me.init(timeout=200)
    return {
        "seconds to start": time.monotonic() - started,
        "packets for 8 B": packets_per_call(2),
        "packets for 64 KiB": packets_per_call(16384),
        "descriptors": len(os.listdir("/proc/self/fd")) - inherited,
    }


def survive(me):
    victim = me.size - 3
    group = dist.new_group()
    with pytest.raises(ucc_safe.MismatchError) as caught:
        dist.all_reduce(torch.ones(5 if me.rank == 7 else 4), group=group)
    assert caught.value.ranks == [7]
    me.meet()
    if me.rank == victim:
        os.kill(os.getpid(), signal.SIGKILL)
    started = time.monotonic()
    with pytest.raises(ucc_safe.PeerError) as caught:
        check_sum()
    noticed = time.monotonic()
    assert caught.value.ranks == [victim]
    assert ucc_safe.shrink() == [rank for rank in range(me.size) if rank != victim]
    shrunk = time.monotonic()
    check_sum(count=100_000)
    assert ucc_safe.status()["engines"]["cpu"] == ["shm", "ucc"]
    return {"seconds to name a kill": noticed - started, "seconds to shrink": shrunk - noticed}


def test_sixty_four_ranks_on_thirty_two_hosts(hosts, run):
    cluster = hosts(32)

    def most(count):
        def body(me):
            cluster[me.rank // 2].enter()
            return measure(me) | survive(me)

        outcome = run(body, 2 * count, init=False, dies=[2 * count - 3], limit=280)
        ranks = list(filter(None, outcome.values))
        figures = {name: round(max(rank[name] for rank in ranks), 1) for name in ranks[0]}
        print(count, "hosts:", figures)
        return figures

    few, many = most(8), most(32)
    for name in ("packets for 8 B", "packets for 64 KiB", "descriptors"):
        assert many[name] <= 2.2 * few[name], name
