"""Send and recv."""

import time

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from mishaps import footprint
from ranks import check_sum
from reference import sample


def wait_all(works):
    for work in works:
        work.wait()


def test_sizes_around_every_frame_and_window(run, engine):
    edges = [kib * 1024 for kib in (32, 64, 255, 512, 4096)]
    sizes = [0, 1, *(edge + step for edge in edges for step in (-64, 0, 1)), 9_000_001]

    def body(me):
        for size in sizes:
            due = sample(size, torch.uint8)
            if me.rank == 0:
                dist.send(sent := due.clone(), 1)
                sent.zero_()  # Ours again, once send has returned.
            else:
                dist.recv(received := torch.zeros_like(due), 0)
                assert torch.equal(received, due), size

    run(body, engine=engine)


def test_all_31_bits_of_a_tag_count(run, engine):
    tags = [0, 2**31 - 1, *(1 << bit for bit in range(31))]

    def body(me):
        if me.rank == 0:
            wait_all([dist.isend(torch.tensor([tag]), 1, tag=tag) for tag in tags])
            return
        for tag in reversed(tags):
            dist.recv(received := torch.tensor([-1]), 0, tag=tag)
            assert received.item() == tag

    run(body, engine=engine)


def test_messages_with_one_tag_keep_their_order(run, engine):
    def body(me):
        peer = 1 - me.rank
        counts = [100_000 if number % 50 == 0 else 1000 for number in range(600)]
        sends = [dist.isend(torch.full((n,), i), peer) for i, n in enumerate(counts)]
        check_sum()  # A backlog of messages holds up no collective.
        for number, count in enumerate(counts):
            dist.recv(received := torch.full((count,), -1), peer)
            assert received.eq(number).all()
        wait_all(sends)

    run(body, engine=engine)


def test_receiving_from_any_source(run, engine):
    def body(me):
        if me.rank > 0:
            for number in range(5):
                dist.send(torch.tensor([me.rank, number]).repeat(10_000), 0, tag=7)
            return
        seen = {1: [], 2: [], 3: []}
        for _ in range(15):
            source = dist.recv(received := torch.zeros(20_000, dtype=torch.int64), tag=7)
            assert received[::2].eq(source).all()
            seen[source].append(received[-1].item())
        assert all(numbers == [0, 1, 2, 3, 4] for numbers in seen.values())

    run(body, 4, engine=engine)


@pytest.mark.parametrize("size", [1, 3])
def test_a_batch_with_everyone_and_oneself(run, engine, size):
    def body(me):
        for count in (3, 300_000):
            inbox = torch.zeros(count, size).t()
            operations = []
            for peer in range(size):
                sent = torch.full((count,), 10.0 * me.rank + peer)
                operations += [
                    dist.P2POp(dist.irecv, inbox[peer], peer),
                    dist.P2POp(dist.isend, sent, peer),
                ]
            wait_all(dist.batch_isend_irecv(operations))
            assert all(inbox[peer].eq(10 * peer + me.rank).all() for peer in range(size))

    run(body, size, engine=engine)


def test_groups_do_not_see_each_others_messages(run, engine):
    def body(me):
        groups = [dist.group.WORLD, dist.new_group(), dist.new_group()]
        if me.rank == 0:
            wait_all([dist.isend(torch.tensor([i]), 1, group) for i, group in enumerate(groups)])
            return
        for i in (2, 0, 1):
            dist.recv(received := torch.tensor([-1]), 0, groups[i])
            assert received.item() == i

    run(body, engine=engine)


def test_an_unmatched_recv_holds_nothing_up(run, engine):
    def body(me):
        pending = dist.irecv(late := torch.zeros(1), 1 - me.rank, tag=1)
        check_sum()
        dist.barrier()
        assert not pending.is_completed()
        me.meet()
        dist.send(torch.ones(1), 1 - me.rank, tag=1)
        pending.wait()
        assert late.item() == 1

    run(body, engine=engine)


def test_a_send_that_returned_is_delivered_though_its_sender_leaves(run, engine):
    def body(me):
        due = sample(500_000)
        if me.rank == 0:
            dist.send(due, 1)
            dist.destroy_process_group()
        else:
            time.sleep(0.1)
            dist.recv(received := torch.zeros_like(due), 0)
            assert torch.equal(received, due)

    run(body, engine=engine)


@pytest.mark.parametrize("wrong", [torch.zeros(3), torch.zeros(5), torch.zeros(4).int()])
def test_a_message_that_does_not_fit_is_an_error_at_both_ends(run, wrong):
    def body(me):
        with pytest.raises(ucc_safe.MismatchError, match="send of 4 x float32") as caught:
            dist.recv(wrong, 0) if me.rank else dist.send(torch.ones(4), 1)
        assert caught.value.ranks == [0, 1] and not wrong.any()

    run(body)


def test_messages_that_come_early_take_bounded_memory(run):
    def body(me):
        x, count = torch.ones(8000), 4000  # 128 MB in all.
        before = footprint()[0]
        if me.rank == 0:
            works = [dist.isend(x, 1, tag=tag) for tag in range(count + 1)]
            return all(work.wait() for work in works)
        dist.recv(x, 0, tag=count)
        grown = footprint()[0] - before
        for tag in reversed(range(count)):
            dist.recv(x.zero_(), 0, tag=tag)
            assert x[-1] == 1
        return grown < 48

    assert run(body).values == [True, True]
