"""Making and destroying groups."""

import itertools
import json
import os
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from ranks import check_sum
from stores import MinimalStore


def test_every_subset_makes_a_group(run, engine):
    def body(me):
        subsets = [ranks for n in (1, 2, 3) for ranks in itertools.combinations(range(3), n)]
        groups = {ranks: dist.new_group(list(ranks)) for ranks in subsets}
        for ranks, group in groups.items():
            if me.rank in ranks:
                check_sum(group)
                status = ucc_safe.status(group)
                assert status["ranks"] == list(ranks)
                assert status["engines"]["cpu"] == [engine if len(ranks) > 1 else "local"]
                dist.destroy_process_group(group)
        check_sum()

    run(body, 3, engine=engine)


def test_eleven_ranks(run, engine):
    def body(me):
        check_sum(count=100_001)
        odd = dist.new_group(list(range(1, 11, 2)))
        if me.rank % 2:
            check_sum(odd)

    run(body, 11, engine=engine)


def test_only_members_need_take_part(run, engine):
    def body(me):
        if me.rank != 0:
            check_sum(dist.new_group([1, 2], use_local_synchronization=True))

    run(body, 3, engine=engine)


def test_groups_of_one_after_traffic_as_crashes_torch_ucc(run, engine):
    def body(me):
        check_sum()
        dist.recv(torch.zeros(1), 0) if me.rank else dist.send(torch.ones(1), 1)
        groups = [dist.new_group(ranks) for ranks in ([0, 1], [0], [1])]
        check_sum(groups[0])
        check_sum(groups[1 + me.rank])
        dist.destroy_process_group()

    assert run(body, engine=engine, env={"TORCH_UCC_COLL_BACKEND": "xccl"}).outputs == ["", ""]


def test_a_world_of_one_needs_no_store_and_no_ucc(run):
    def body(me):
        store = MinimalStore()
        me.init(store=store)
        check_sum()
        check_sum(dist.new_group([0]))
        assert ucc_safe.status()["engines"]["cpu"] == ["local"]
        assert not store.traffic
        with open("/proc/self/maps") as maps:
            assert "libucc.so" not in maps.read()

    run(body, 1, engine="ucc", init=False)


def test_init_again_with_other_ranks_and_engines(run):
    def body(me):
        for attempt, engine in enumerate(["ucc", "gloo", "shm", "ucc"]):
            os.environ["UCC_SAFE_ENGINES"] = engine
            rank = (me.rank + attempt) % me.size
            me.init(rank=rank, init_method=f"file://{me.folder}/store{attempt}")
            check_sum(count=100_000)
            dist.recv(torch.zeros(1), 0) if rank else dist.send(torch.ones(1), 1)
            assert ucc_safe.status()["engines"]["cpu"] == [engine]
            dist.destroy_process_group()

    assert run(body, init=False).outputs == ["", ""]


def test_destroy_waits_for_no_peer(run, engine):
    def body(me):
        check_sum()
        if me.rank == 1:
            me.meet()
        dist.destroy_process_group()
        if me.rank == 0:
            me.meet()

    assert run(body, engine=engine, limit=20).outputs == ["", ""]


def test_destroy_finishes_calls_in_flight(run, engine):
    def body(me):
        tensor = torch.ones(2_000_000)
        work = dist.all_reduce(tensor, async_op=True)
        dist.destroy_process_group()
        work.wait()
        assert tensor.eq(2).all()

    run(body, engine=engine)


def test_a_destroyed_group_refuses_calls(run):
    def body(me):
        group = dist.new_group()
        dist.destroy_process_group(group)
        with pytest.raises(ucc_safe.AbortedError, match="destroyed"):
            group.allreduce([torch.ones(1)]).wait()
        check_sum()

    run(body)


def test_an_absent_member_is_named_by_its_global_rank(run):
    def body(me):
        if me.rank == 1:
            with pytest.raises(ucc_safe.BootstrapError, match="rank 2 did not") as caught:
                dist.new_group([1, 2], timeout=timedelta(seconds=0.5))
            assert caught.value.ranks == [2]
        me.meet()
        check_sum()

    run(body, 3)


def test_ranks_that_disagree_on_the_members_are_told(run):
    def body(me):
        if me.rank != 2:
            with pytest.raises(ucc_safe.BootstrapError, match="disagree on its size or members"):
                dist.new_group([0, 1] if me.rank else [0, 1, 2], timeout=timedelta(seconds=10))
        check_sum()

    run(body, 3)


def test_a_timeout_that_means_never_does_not_overflow(run, engine):
    def body(me):
        timeout = timedelta(days=365_000)  # More nanoseconds than 64 bits hold.
        group = dist.new_group(timeout=timeout)
        group.set_timeout(timeout)
        time.sleep(0.05 * me.rank)
        check_sum(group)
        time.sleep(0.05 * me.rank)
        assert dist.barrier(group, async_op=True).wait(timeout)

    run(body, engine=engine)


def test_members_keep_the_order_of_a_split(run, engine):
    def body(me):
        order = [2, 0, 1]
        group = dist.group.WORLD.split_group(order, group_name="shuffled")
        gathered = torch.zeros(3, 1)
        group.allgather([list(gathered)], [torch.tensor([float(me.rank)])]).wait()
        # Whether or not torch sorts them, the data must follow rank().
        assert gathered[group.rank()].item() == me.rank
        assert gathered.flatten().tolist() == ucc_safe.status(group)["ranks"]

    run(body, 3, engine=engine)


def test_split_group(run, engine):
    def total(group):
        tensor = torch.tensor([1 << dist.get_rank()])
        group.allreduce([tensor]).wait()
        return tensor.item()

    def body(me):
        for attempt in range(2):
            ranks = [0, 2, 3] if me.rank != 1 else [1]
            part = dist.group.WORLD.split_group(ranks, group_name=f"part{attempt}")
            assert (part.rank(), part.size()) == (ranks.index(me.rank), len(ranks))
            assert total(part) == sum(1 << rank for rank in ranks)
        if me.rank >= 2:
            pair = part.split_group([1, 2], group_name="pair")
            assert total(pair) == 0b1100 and ucc_safe.status(pair)["ranks"] == [2, 3]
        check_sum()

    run(body, 4, engine=engine)


def test_a_subgroup_of_a_gloo_job(run):
    def body(me):
        store = dist.FileStore(str(me.folder / "keys"), me.size)
        dist.init_process_group("gloo", store=store, rank=me.rank, world_size=me.size)
        group = dist.new_group([1, 2], backend="ucc_safe")
        if me.rank > 0:
            check_sum(group)
            assert ucc_safe.status(group)["ranks"] == [1, 2]
        with pytest.raises(ValueError, match="does not run on ucc_safe"):
            ucc_safe.status()
        check_sum()

    run(body, 3, init=False, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_a_gloo_subgroup_of_our_job(run):
    def body(me):
        check_sum(dist.new_group(backend="gloo"))
        check_sum()

    run(body, env={"GLOO_SOCKET_IFNAME": "lo"})


def test_status_is_plain_json_and_refuses_what_is_no_group(run):
    def body(me):
        with pytest.raises(ValueError, match="no default group"):
            ucc_safe.status()
        me.init()
        status = ucc_safe.status()
        assert json.loads(json.dumps(status)) == status
        assert (status["engines"]["cpu"], status["declined"], status["error"]) == (
            ["shm"],
            {},
            None,
        )
        others = [dist.new_group([rank]) for rank in range(2)][1 - me.rank]
        with pytest.raises(ValueError, match="not a member"):
            ucc_safe.status(others)

    run(body, init=False)
