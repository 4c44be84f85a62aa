"""The forms of call that the property test does not draw."""

import weakref
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from ranks import check_sum
from reference import all_gather_single, assert_same_bits, reduce_scatter_single, reduced, sample


@pytest.mark.parametrize("size", [1, 3])
def test_object_collectives(run, engine, size):
    def body(me):
        objects = [{"rank": rank, "text": "x" * 70_000 * rank} for rank in range(size)]
        root = size - 1
        gathered = [None] * size
        dist.all_gather_object(gathered, objects[me.rank])
        assert gathered == objects
        gathered = [None] * size if me.rank == root else None
        dist.gather_object(objects[me.rank], gathered, dst=root)
        assert me.rank != root or gathered == objects
        received = list(objects) if me.rank == root else [None] * size
        dist.broadcast_object_list(received, src=root)
        assert received == objects
        own = [None]
        dist.scatter_object_list(own, objects if me.rank == root else None, src=root)
        assert own == [objects[me.rank]]
        if size > 1 and me.rank == root:
            dist.send_object_list(objects, dst=0)
        elif size > 1 and me.rank == 0:
            received = [None] * size
            assert dist.recv_object_list(received, src=root) == root
            assert received == objects

    run(body, size, engine=engine)


def test_coalesced_calls(run, engine):
    counts = [5, 0, 70_001]

    def of(rank, times=1):
        return [sample(count * times, torch.bfloat16, rank) for count in counts]

    def body(me):
        everyone = list(zip(*map(of, range(me.size)), strict=True))
        tensors = of(me.rank)
        results = dist.all_reduce_coalesced(tensors, async_op=True).wait()
        for tensor, result, parts in zip(tensors, results, everyone, strict=True):
            assert_same_bits(tensor, reduced(parts))
            assert_same_bits(result, tensor)

        by_rank = [of(99) for _ in range(me.size)]
        dist.all_gather_coalesced(by_rank, of(me.rank))
        for rank, outputs in enumerate(by_rank):
            assert_same_bits(torch.cat(outputs), torch.cat(of(rank)))

        for options in ({}, {"async_ops": True}, {"device": torch.device("cpu")}):
            tensors, gathered, shares = of(me.rank), of(99, me.size), of(99)
            for call, arguments in [
                (dist.all_reduce, [tensors]),
                (all_gather_single, [gathered, of(me.rank)]),
                (reduce_scatter_single, [shares, of(me.rank, me.size)]),
            ]:
                with dist._coalescing_manager(**options) as manager:
                    for one in zip(*arguments, strict=True):
                        call(*one)
                manager.wait()
            for i, parts in enumerate(everyone):
                assert_same_bits(tensors[i], reduced(parts))
                assert_same_bits(gathered[i], torch.cat(parts))
                total = reduced([of(rank, me.size)[i] for rank in range(me.size)])
                assert_same_bits(shares[i], total.view(me.size, counts[i])[me.rank])

    run(body, 3, engine=engine)


def test_a_coalesced_call_writes_nothing_if_its_last_tensor_differs(run, engine):
    def body(me):
        first, last = torch.ones(3), torch.ones(4 + me.rank)
        with pytest.raises(ucc_safe.MismatchError), dist._coalescing_manager():
            dist.all_reduce(first)
            dist.all_reduce(last)
        assert first.eq(1).all() and last.eq(1).all()

    run(body, engine=engine)


def test_a_coalesced_batch_may_mix_calls_or_be_empty(run):
    def body(me):
        cpu = torch.device("cpu")
        with dist._coalescing_manager(device=cpu, async_ops=True) as manager:
            pass
        manager.wait()
        first, second = torch.full((3,), me.rank), torch.full((300_000,), me.rank)
        with dist._coalescing_manager(device=cpu, async_ops=True) as manager:
            dist.broadcast(first, 1)
            dist.reduce(second, 0)
        manager.wait()
        assert first.eq(1).all() and second.eq(1).all()

    run(body)


def test_sparse_allreduce(run, engine):
    def of(rank, dtype):
        entries = 3 * rank  # None on rank 0, and repeated indices on the others.
        indices = torch.arange(entries).remainder(2 + rank).unsqueeze(0)
        values = torch.arange(entries * 2).view(entries, 2).mul(3).to(dtype)
        return torch.sparse_coo_tensor(indices, values, (6, 2), check_invariants=True)

    def body(me):
        for dtype in (torch.float32, torch.bfloat16, torch.int64):
            total = sum(of(rank, dtype).to_dense() for rank in range(me.size))
            tensor = of(me.rank, dtype)
            (result,) = dist.all_reduce(tensor, async_op=True).get_future().wait()
            assert tensor.is_sparse and torch.equal(tensor.to_dense(), total)
            assert torch.equal(result.to_dense(), total)
        tensor = of(me.rank, torch.float32)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        assert torch.equal(tensor.to_dense(), total / me.size)
        nothing = of(0, torch.float32)
        dist.all_reduce(nothing)
        assert nothing._nnz() == 0

    run(body, 3, engine=engine)


def test_all_to_all_splits_count_rows(run):
    def body(me):
        def rows(source, target):
            return torch.full((source + 2 * target, 2, 3), 10 * source + target)

        sent = [rows(me.rank, peer) for peer in range(me.size)]
        due = [rows(peer, me.rank) for peer in range(me.size)]
        output = torch.zeros_like(torch.cat(due))
        dist.all_to_all_single(output, torch.cat(sent), [*map(len, due)], [*map(len, sent)])
        assert torch.equal(output, torch.cat(due))
        even = torch.zeros(me.size, 4)
        dist.all_to_all_single(even, torch.full((me.size, 4), float(me.rank)))
        assert even[:, 3].tolist() == [0, 1, 2]

    run(body, 3)


def test_roots_and_peers_are_global_ranks(run):
    def body(me):
        group = dist.new_group([1, 2])
        if me.rank == 0:
            return
        tensor = torch.tensor([me.rank])
        dist.reduce(tensor, dst=1, group=group)
        assert tensor.item() == (3 if me.rank == 1 else 2)
        dist.broadcast(tensor, src=2, group=group)
        assert tensor.item() == 2
        if me.rank == 2:
            dist.send(tensor, dst=1, group=group)
        else:
            assert dist.recv(tensor, group=group) == 2

    run(body, 3)


def test_a_barrier_follows_earlier_work(run, engine):
    def body(me):
        tensors = [torch.ones(200_000) for _ in range(8)]
        works = [dist.all_reduce(tensor, async_op=True) for tensor in tensors]
        (me.folder / f"arrived{me.rank}").touch()
        dist.barrier()
        assert all(tensor.eq(me.size).all() for tensor in tensors)
        assert all(work.is_completed() for work in works)
        assert len(list(me.folder.glob("arrived*"))) == me.size

    run(body, 3, engine=engine)


def test_monitored_barrier_names_the_absent_rank(run, engine):
    def body(me):
        world = dist.group.WORLD
        world.monitored_barrier(timedelta(seconds=20))
        check_sum()
        if me.rank != 1:
            with pytest.raises(ucc_safe.CollectiveTimeoutError, match="rank 1") as caught:
                world.monitored_barrier(timedelta(seconds=0.3), wait_all_ranks=True)
            assert caught.value.ranks == [1]
            assert me.rank != 0 or "Ranks 1 failed to pass monitoredBarrier" in str(caught.value)

    run(body, 3, engine=engine)


def test_set_timeout_applies_to_later_calls_of_that_group_alone(run):
    def body(me):
        hasty, patient = dist.new_group(), dist.new_group(timeout=timedelta(seconds=20))
        hasty.set_timeout(timedelta(seconds=0.2))
        if me.rank == 0:
            waiting = dist.all_reduce(torch.ones(1), group=patient, async_op=True)
            with pytest.raises(ucc_safe.CollectiveTimeoutError, match=r"0\.2 s") as caught:
                check_sum(hasty)
            assert caught.value.ranks == [1]
            me.meet()
            waiting.wait()
        else:
            me.meet()
            dist.all_reduce(torch.ones(1), group=patient)

    run(body, limit=20)


def test_status_counts_calls_by_engine(run, engine):
    def body(me):
        before = ucc_safe.status()["calls"].get(engine, 0)
        for _ in range(3):
            check_sum()
        return ucc_safe.status()["calls"], before

    for calls, before in run(body, engine=engine).values:
        assert calls == {engine: before + 3}


def test_a_sparse_sum_reaches_the_tensor_behind_an_alias(run):
    def one_hot(rank, dtype=torch.float32):
        return torch.eye(3)[rank].to(dtype).to_sparse()

    def body(me):
        gradient, complex_one = one_hot(me.rank), one_hot(me.rank, torch.complex64)
        copy = gradient.clone()
        alias = gradient.data
        for total in (1, 2):
            dist.all_reduce(alias)
            assert gradient.to_dense().tolist() == alias.to_dense().tolist() == [total, total, 0]
        assert torch.equal(copy.to_dense(), one_hot(me.rank).to_dense())
        if torch.__version__ >= "2.12":  # Before, torch cannot view it as reals.
            dist.all_reduce(complex_one)
            assert complex_one.to_dense().tolist() == [1, 1, 0]
            with pytest.raises(ValueError, match="view of another sparse tensor"):
                dist.all_reduce(torch.eye(2, dtype=torch.complex64).to_sparse().t())
        with pytest.raises(ValueError, match="cannot add those of dtype uint16"):
            dist.all_reduce(one_hot(0).to(torch.uint16))
        with pytest.raises(ValueError, match="must be contiguous"):
            dist.broadcast(torch.zeros(4, dtype=torch.uint8).view(torch.uint4)[::2], 0)
        check_sum()

    run(body)


@pytest.mark.parametrize("device", [None, torch.device("cpu")])
def test_calls_run_again_after_an_error_in_a_coalescing_block(run, device):
    def body(me):
        with pytest.raises(ValueError, match="overlaps"), dist._coalescing_manager(device=device):
            dist.broadcast(torch.ones(1).expand(3), 1 - me.rank)
        check_sum()
        dist.all_reduce(x := torch.ones(1))
        storage = weakref.ref(x.untyped_storage())
        del x
        assert storage() is None

    run(body)


def test_a_coalescing_block_leaves_other_threads_calls_alone(run):
    def body(me):
        with dist._coalescing_manager(device=torch.device("cpu")), ThreadPoolExecutor() as pool:
            dist.broadcast(torch.ones(1), 0)
            receiving = pool.submit(dist.irecv, x := torch.zeros(1), 1 - me.rank).result()
        dist.send(torch.ones(1), 1 - me.rank)
        receiving.wait()
        assert x == 1

    run(body)
