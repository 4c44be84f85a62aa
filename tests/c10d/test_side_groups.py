"""Groups that join separate jobs on a store of their own, as for sending weights to inference."""

import signal
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

import ucc_safe
from mishaps import die
from ranks import check_sum


def start_job(me, members, backend="ucc_safe"):
    if me.rank in members:
        place = {"rank": members.index(me.rank), "world_size": len(members)}
        dist.init_process_group(backend, f"file://{me.folder}/job{members[0]}", **place)


def side_group(me, members):
    rank, size = members.index(me.rank), len(members)
    store = dist.FileStore(f"{me.folder}/side", -1)
    group, _ = distributed_c10d._new_process_group_helper(
        size, rank, [], dist.Backend("ucc_safe"), store, "weights", timeout=timedelta(seconds=30)
    )
    distributed_c10d._world.pg_group_ranks[group] = {rank: rank for rank in range(size)}
    return group


def gather_ranks(me, side):
    ranks = torch.empty(side.size(), dtype=torch.int64)
    dist.all_gather_into_tensor(ranks, torch.tensor([me.rank]), side)
    return ranks.tolist()


@pytest.mark.parametrize("other", ["ucc_safe", "gloo", "none", "later"])
def test_two_jobs_in_a_numbering_of_their_own(run, other):
    def body(me):
        start_job(me, [0, 1])
        if other in ("ucc_safe", "gloo"):
            start_job(me, [2, 3], other)
        side = side_group(me, [3, 0, 2]) if me.rank != 1 else None
        if other == "later":
            start_job(me, [2, 3])
        assert side is None or gather_ranks(me, side) == [3, 0, 2]
        if dist.is_initialized():
            check_sum(dist.new_group())

    assert not any(run(body, 4, init=False, env={"GLOO_SOCKET_IFNAME": "lo"}).outputs)


@pytest.mark.parametrize("ending", [die, lambda me: dist.destroy_process_group()])
def test_a_job_outlives_the_other(run, ending):
    def body(me):
        start_job(me, [0])
        start_job(me, [1, 2])
        side = side_group(me, [1, 2, 0])
        me.meet()
        if me.rank == 0:
            return ending(me)
        with pytest.raises(ucc_safe.PeerError, match=r'"weights".*rank 2') as caught:
            gather_ranks(me, side)
        assert caught.value.ranks == [2] and ucc_safe.status()["error"] is None
        dist.destroy_process_group(side)
        check_sum(dist.new_group())

    run(body, 3, init=False, dies=[0])


def test_a_crash_is_told_to_every_job_under_the_rank_of_the_process(run):
    def body(me):
        start_job(me, [0, 1], "gloo")
        groups = [dist.new_group(backend="ucc_safe") for _ in range(17)]
        groups.append(side_group(me, [1, 0]))
        me.meet()
        if me.rank == 1:
            die(me, signal.SIGSEGV)
        for group in groups:
            with pytest.raises(ucc_safe.PeerError, match="SIGSEGV"):
                dist.all_reduce(torch.ones(1), group=group)

    outputs = run(body, init=False, dies=[1], env={"GLOO_SOCKET_IFNAME": "lo"}).outputs
    assert "fatal: rank 1" in outputs[1]
