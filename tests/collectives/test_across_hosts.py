"""The algorithms that a network uses, with sizes on both sides of each threshold."""

import functools
import operator
import os
import signal
import threading

import pytest
import torch
import torch.distributed as dist

import ucc_safe
from hosts import hosts_fixture  # noqa: F401
from ranks import check_sum
from reference import all_gather_single, assert_same_bits, reduce_op, reduce_scatter_single, sample

KIB = 1024
LAYOUTS = {
    "five hosts": (0, 1, 2, 3, 4),
    "four hosts": (0, 1, 2, 3),
    "pairs": (0, 0, 1, 1, 2, 2),
    "uneven": (0, 1, 2, 1, 3, 1, 0),
}


@pytest.fixture
def run_on(run, hosts):
    """run_on(places, body): rank i runs on host places[i]."""

    def run_on(places, body, **options):
        cluster = hosts(max(places) + 1)

        def moved(me):
            cluster[places[me.rank]].enter()
            me.init()
            return body(me)

        return run(moved, len(places), init=False, **options)

    return run_on


def sum_in_order(terms, places):
    """By rank within a host. Then the first hosts in pairs, until a complete tree is left."""
    by_host = {}
    for term, place in zip(terms, places, strict=True):
        by_host.setdefault(place, []).append(term)
    sums = [functools.reduce(operator.add, of_host) for of_host in by_host.values()]
    while len(sums) > 1:
        pairs = len(sums) - 2 ** ((len(sums) - 1).bit_length() - 1)
        sums[: 2 * pairs] = [sums[2 * i] + sums[2 * i + 1] for i in range(pairs)]
    return sums[0]


def repeated(pattern, count):
    return pattern.repeat(count // len(pattern) + 1)[:count].clone()


def around(edges, itemsize):
    return [1, *(edge // itemsize + beyond for edge in edges for beyond in (0, 1))]


def check_sums(me, places, dtype, name):
    rows = [sample(1009, dtype, rank) for rank in range(me.size)]
    factors = [1.1 + rank if name == "PREMUL_SUM" else 1 for rank in range(me.size)]
    total = sum_in_order([row.float() * f for row, f in zip(rows, factors, strict=True)], places)
    due = (total / me.size if name == "AVG" else total).to(dtype)
    op = reduce_op(name, factors[me.rank])
    edges = [2 * KIB * dtype.itemsize, 256 * KIB, 64 * KIB * me.size, 1300 * KIB]
    for count in around(edges, dtype.itemsize):
        own, expected = repeated(rows[me.rank], count), repeated(due, count)
        dist.all_reduce(tensor := own.clone(), op)
        assert_same_bits(tensor, expected)
        root = count % me.size
        dist.reduce(tensor := own.clone(), root, op)
        assert_same_bits(tensor, expected if me.rank == root else own)
    for count in around([KIB, 16 * KIB, 300 * KIB], dtype.itemsize):
        whole = repeated(rows[me.rank], count * me.size)
        reduce_scatter_single(part := torch.empty(count, dtype=dtype), whole, op)
        assert_same_bits(part, repeated(due, count * me.size).split(count)[me.rank])


@pytest.mark.parametrize(
    ("layout", "engines"),
    [*((layout, "shm,ucc") for layout in LAYOUTS), ("uneven", "shm,gloo"), ("pairs", "ucc")],
)
def test_neither_size_nor_engine_changes_the_bits_of_a_sum(run_on, layout, engines):
    def body(me):
        check_sums(me, LAYOUTS[layout], torch.float32, "SUM")
        check_sums(me, LAYOUTS[layout], torch.bfloat16, "AVG")
        check_sums(me, LAYOUTS[layout], torch.float32, "PREMUL_SUM")

    run_on(LAYOUTS[layout], body, engine=engines)


@pytest.mark.parametrize(
    ("layout", "engines"),
    [("five hosts", "ucc"), ("pairs", "shm,gloo"), ("uneven", "shm,ucc")],
)
def test_data_moves_right_at_every_size(run_on, layout, engines):
    def body(me):
        rows = [sample(1009, torch.uint8, rank) for rank in range(me.size)]
        hosts = max(LAYOUTS[layout]) + 1
        for count in around([8 * KIB, 16 * KIB, 64 * KIB * (hosts - 2), 900 * KIB], 1):
            root = count % me.size
            dist.broadcast(tensor := repeated(rows[me.rank], count), root)
            assert tensor.equal(repeated(rows[root], count)), count
        for count in around([8 * KIB // me.size, 16 * KIB, 40 * KIB, 600 * KIB], 1):
            parts = [repeated(row, count) for row in rows]
            all_gather_single(
                whole := torch.zeros(count * me.size, dtype=torch.uint8), parts[me.rank]
            )
            assert whole.equal(torch.cat(parts)), count
            uneven = [part[: count * (rank % 3) // 2] for rank, part in enumerate(parts)]
            dist.all_gather(outputs := list(map(torch.zeros_like, uneven)), uneven[me.rank])
            assert all(map(torch.equal, outputs, uneven)), count
            outputs = [torch.zeros_like(uneven[me.rank]) for _ in rows]
            dist.all_to_all(outputs, [part + me.rank for part in uneven])
            assert all(got.equal(uneven[me.rank] + i) for i, got in enumerate(outputs)), count

    run_on(LAYOUTS[layout], body, engine=engines)


COUNTS = {"inline": 5, "medium": 10_000, "large": 400_000}


@pytest.mark.parametrize("engines", ["shm,ucc", "shm,gloo"])
def test_calls_that_select_different_algorithms_are_a_mismatch(run_on, engines):
    def body(me):
        pairs = [(usual, odd) for usual in COUNTS.values() for odd in COUNTS.values()]
        for culprit, (usual, odd) in enumerate(pair for pair in pairs if pair[0] != pair[1]):
            group = dist.new_group()
            tensor = torch.ones(odd if me.rank == culprit else usual)
            with pytest.raises(ucc_safe.MismatchError) as caught:
                dist.all_reduce(tensor, group=group)
            assert caught.value.ranks == [culprit] and tensor.eq(1).all()

    run_on(LAYOUTS["pairs"], body, engine=engines)


@pytest.mark.parametrize(("size", "victim"), [("inline", 2), ("medium", 1), ("large", 4)])
def test_a_kill_in_any_algorithm_gives_right_data_or_names_the_rank(run_on, size, victim):
    count = COUNTS[size]

    def body(me):
        check_sum()
        if me.rank == victim:
            threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGKILL]).start()
        with pytest.raises(ucc_safe.PeerError) as caught:
            for turn in range(10**6):
                dist.all_reduce(tensor := torch.full((count,), turn + me.rank))
                assert tensor.eq(turn * me.size + sum(range(me.size))).all()
                root = turn % me.size
                dist.broadcast(tensor := torch.full((count,), turn + me.rank), root)
                assert tensor.eq(turn + root).all()
        assert caught.value.ranks == [victim]

    run_on(LAYOUTS["pairs"], body, dies=[victim])


def test_a_link_that_fails_on_first_use_gives_an_error_on_all_ranks(hosts, run):
    """Of six ranks, 0 and 3 meet neither in the self-test nor in the failure detector."""
    cluster = hosts(6)

    def body(me):
        cluster[me.rank].enter()
        me.init()
        me.meet()
        if me.rank == 0:
            cluster[3].reject(f"ip saddr {cluster[0].addresses['eth0']}")
        me.meet()
        with pytest.raises(ucc_safe.Error) as caught:
            dist.all_to_all_single(torch.zeros(6), torch.ones(6))
        assert caught.value.ranks in ([0], [3]), caught.value

    run(body, 6, init=False)


@pytest.mark.parametrize(("size", "setting"), [(2, "1"), (5, "1"), (3, "SHARP")])
def test_the_reductions_of_ucc_give_every_rank_the_same_sum(run, size, setting):
    def is_close(tensor, exact):
        return tensor.double().allclose(exact, rtol=torch.finfo(tensor.dtype).eps, atol=1e-5)

    def body(me):
        is_reordered = False
        for dtype in (torch.float32, torch.float64, torch.bfloat16):
            for count in (3, 5003, 700_001):
                rows = [sample(count, dtype, rank) for rank in range(size)]
                total = functools.reduce(operator.add, [row.double() for row in rows])
                dist.all_reduce(tensor := rows[me.rank].clone())
                assert is_close(tensor, total)
                dist.broadcast(first := tensor.clone(), 0)
                assert_same_bits(tensor, first)
                if dtype == torch.float32:
                    is_reordered |= not tensor.equal(functools.reduce(operator.add, rows))
                parts = list(rows[me.rank].tensor_split(size))
                dist.reduce_scatter(part := parts[me.rank].clone(), parts, dist.ReduceOp.AVG)
                assert is_close(part, total.tensor_split(size)[me.rank] / size)
        assert is_reordered == (size > 2)

    outcome = run(body, size, engine="ucc", env={"UCC_SAFE_UCC_REDUCTIONS": setting})
    # No test machine has such a switch.
    assert ("ucc with sharp was declined" in outcome.outputs[0]) == (setting == "SHARP")
