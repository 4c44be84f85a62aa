"""status()["slow"] names the ranks that are persistently late, and no others."""

import random
import re
import time

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from ranks import check_sum


def step_until(step, slow):
    """Takes steps until all ranks list `slow`."""
    while True:
        for _ in range(10):
            step()
        agreed = torch.tensor(ucc_safe.status()["slow"] == slow)
        dist.all_reduce(agreed, dist.ReduceOp.MIN)
        if agreed:
            return


def test_a_slow_rank_is_named_once_and_leaves_the_list_when_it_recovers(run):
    def body(me):
        row, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        column, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])

        def step(lateness):
            time.sleep(0.02 + lateness * (me.rank == 3))
            check_sum(row)
            check_sum(column)
            assert ucc_safe.status()["slow"] in ([], [3])

        step_until(lambda: step(0.02), [3])
        assert ucc_safe.status(row)["slow"] == ([3] if me.rank >= 2 else [])
        step_until(lambda: step(0), [])

    (warning,) = "".join(run(body, 4).outputs).splitlines()
    late = re.search(r"rank 3 \(.*\) is slow: it comes ([\d.]+) ms late .* (\d+)% of", warning)
    assert 5 < float(late[1]) < 15 and 30 < int(late[2]) < 65


def test_a_slow_rank_is_named_when_the_others_wait_on_futures(run):
    def body(me):
        def step():
            time.sleep(0.05 if me.rank == 1 else 0.02)
            dist.all_reduce(torch.ones(10_000), async_op=True).get_future().wait()

        step_until(step, [1])

    run(body, 3)


def test_jitter_a_checkpoint_and_a_pending_recv_are_not_slowness(run):
    def body(me):
        noise = random.Random(me.rank)
        stop = dist.irecv(torch.zeros(1), 0) if me.rank else None
        for step in range(250):
            time.sleep(noise.uniform(0.015, 0.025) + 1.5 * (me.rank == 0 and step == 170))
            assert not (stop and stop.is_completed())
            check_sum()
            assert ucc_safe.status()["slow"] == []

    assert run(body, 3).outputs == [""] * 3


@pytest.mark.slow
def test_lateness_that_computing_hides_is_not_slowness(run):
    """As in DDP: rank 1 is 10 ms behind for all twenty buckets, which costs 10 ms once."""

    def body(me):
        for _ in range(20):
            futures, start = [], time.monotonic() + 0.01 * me.rank
            for bucket in range(1, 21):
                while time.monotonic() < start + 0.02 * bucket:
                    torch.ones(100_000).sum()
                futures.append(dist.all_reduce(torch.ones(10_000), async_op=True).get_future())
            torch.futures.wait_all(futures)
            assert ucc_safe.status()["slow"] == []

    run(body)
