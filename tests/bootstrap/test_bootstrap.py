"""The validated out-of-band allgather, among threads, and init_process_group on top of it."""

import collections
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

import ucc_safe
from ranks import check_sum
from stores import Client, FullStore, MinimalStore
from ucc_safe import _native


@pytest.fixture
def apart(run):
    """Runs a function in a process of its own, so that this one stays safe to fork."""
    return lambda body: run(lambda me: body(), 1, init=False, limit=120)


def payloads(rank, attempt=0):
    return [b"%d of %d" % (rank, attempt), b"", bytes([rank % 256, attempt, 0]) * (rank % 7 * 50)]


def answer(size, attempt=0):
    return [[payloads(rank, attempt)[i] for rank in range(size)] for i in range(3)]


def meet(stores, claims=None, *, timeout=100, attempt=0, late=()):
    """Returns the result or the BootstrapError of each (rank, size) in `claims`."""
    claims = claims or [(rank, len(stores)) for rank in range(len(stores))]
    allgather = _native.load().allgather

    def attend(store, claim):
        rank, size = claim
        time.sleep(0.15 if rank in late else 0)
        try:
            return allgather(store, rank, size, payloads(rank, attempt), timeout)
        except ucc_safe.BootstrapError as error:
            return error

    with ThreadPoolExecutor(len(claims)) as pool:
        return list(pool.map(attend, stores, claims))


def assert_all_blame(outcomes, ranks, words):
    for outcome in outcomes:
        assert isinstance(outcome, ucc_safe.BootstrapError), outcome
        assert outcome.ranks == ranks and words in str(outcome), (outcome.ranks, outcome)


def make_stores(kind, size, folder):
    if kind == "file":
        return [dist.FileStore(str(folder / "keys"), size) for _ in range(size)]
    if kind == "tcp":
        server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        # The other ranks share a client: torch may take seconds over the name of each new socket.
        return [server] + [dist.TCPStore("127.0.0.1", server.port)] * (size - 1)
    return [{"python": FullStore, "minimal": MinimalStore}[kind]()] * size


@pytest.mark.parametrize(
    ("kind", "size"),
    [
        *itertools.product(["tcp", "file", "python", "minimal"], [1, 2, 3, 11]),
        ("tcp", 256),
        *(
            pytest.param(kind, 256, marks=pytest.mark.slow)
            for kind in ("file", "python", "minimal")
        ),
    ],
)
def test_everyone_gets_every_payload(apart, tmp_path, kind, size):
    def body():
        assert meet(make_stores(kind, size, tmp_path)) == [answer(size)] * size

    apart(body)


def test_store_operations_grow_linearly(apart):
    def operations(size):
        store = MinimalStore()
        assert meet([store] * size) == [answer(size)] * size
        # How often a rank polls depends only on how long it waits.
        return store.traffic.total() - store.traffic["poll"]

    def body():
        assert operations(32) <= 1.5 * 8 * operations(4)

    apart(body)


def exchange_large_tables(stores):
    """Asserts that all ranks get two tables of 32 KiB a rank."""
    size, allgather = len(stores), _native.load().allgather
    rounds = [[random.Random(f"{i} {r}").randbytes(1 << 15) for r in range(size)] for i in (0, 1)]

    def attend(rank):
        return allgather(stores[rank], rank, size, [table[rank] for table in rounds], 100)

    with ThreadPoolExecutor(size) as pool:
        assert all(tables == rounds for tables in pool.map(attend, range(size)))
    return 2 * size << 15


def test_the_bytes_read_from_the_store_grow_linearly(apart):
    def body():
        store, sizes = MinimalStore(), []
        client = Client(store, on_get=lambda key, value: sizes.append(len(value)) or value)
        table_bytes = exchange_large_tables([client] * 80)
        assert sum(sizes) < 4 * table_bytes

    apart(body)


def test_ranks_that_cannot_reach_their_parent_read_a_large_table_from_the_store(apart):
    def body():
        store, sizes = MinimalStore(), []
        clients = [Client(store, on_get=lambda key, value: sizes.append(len(value)) or value)] * 20
        clients[1] = Client(store, on_set=lambda key, value: b"?" if "/relay/" in key else value)
        table_bytes = exchange_large_tables(clients)
        assert 8 * table_bytes < sum(sizes) < 12 * table_bytes  # Rank 1 has eight children.

    apart(body)


def test_a_table_may_exceed_what_a_tcp_store_takes_as_one_value(apart, tmp_path):
    def body():
        stores, allgather = make_stores("tcp", 3, tmp_path), _native.load().allgather
        parts = [bytes([rank]) * (3 << 20) for rank in range(3)]
        with ThreadPoolExecutor(3) as pool:
            tables = pool.map(lambda r: allgather(stores[r], r, 3, [parts[r]], 100), range(3))
            assert all(table == [parts] for table in tables)

    apart(body)


def test_few_keys_stay_behind(apart):
    def body():
        store = dist.HashStore()
        assert meet([store] * 11) == [answer(11)] * 11
        assert store.num_keys() <= 6

    apart(body)


def test_a_slow_store_only_slows(apart):
    def dawdle(key, value):
        time.sleep(random.random() * 0.02)
        return value

    def body():
        store = MinimalStore()
        assert meet([Client(store, dawdle, dawdle) for _ in range(11)]) == [answer(11)] * 11

    apart(body)


@pytest.mark.parametrize("kind", ["tcp", "file", "minimal"])
def test_keys_of_earlier_attempts_do_no_harm(apart, tmp_path, kind):
    def body():
        stores = make_stores(kind, 4, tmp_path)
        for attempt, (size, late) in enumerate([(3, [0]), (3, [0]), (4, [0]), (2, [1])]):
            assert meet(stores[:size], attempt=attempt, late=late) == [answer(size, attempt)] * size
            # An attempt that fails leaves more behind.
            assert_all_blame(meet(stores[:1], [(0, 2)], timeout=0.05), [1], "did not arrive")

    apart(body)


def test_replayed_values_are_ignored(apart):
    def body():
        store, earlier, reads = MinimalStore(), {}, collections.Counter()

        def remember(key, value):
            earlier[key.split("/", 1)[-1]] = value  # Without the attempt's nonce.
            return value

        def replay_twice(key, value):
            reads[key] += 1
            return earlier[key.split("/", 1)[-1]] if reads[key] <= 2 else value

        assert meet([Client(store, on_set=remember) for _ in range(3)]) == [answer(3)] * 3
        clients = [Client(store, on_get=replay_twice) for _ in range(3)]
        assert meet(clients, attempt=1, timeout=10) == [answer(3, 1)] * 3
        assert max(reads.values()) > 2

    apart(body)


DAMAGE = {
    "emptied": lambda value: b"",
    "truncated": lambda value: value[:-1],
    "extended": lambda value: value + b"\0",
    "first bit": lambda value: bytes([value[0] ^ 1]) + value[1:],
    "last bit": lambda value: value[:-1] + bytes([value[-1] ^ 128]),
    "huge lengths": lambda value: b"\xff" * len(value),
}


@pytest.mark.parametrize("writer", [0, 2])
def test_each_damaged_value_is_an_error_that_names_its_writer(apart, writer):
    def attempt(damage, number):
        store, writes = MinimalStore(), itertools.count()

        def spoil(key, value):
            return DAMAGE[damage](value) if next(writes) == number else value

        clients = [Client(store, spoil if rank == writer else None) for rank in range(3)]
        return meet(clients, timeout=1.5)

    def body():
        # The first rank also writes its announcement and its verdict.
        cases = list(itertools.product(DAMAGE, range(5 if writer == 0 else 3)))
        with ThreadPoolExecutor(len(cases)) as pool:
            for case, outcomes in zip(cases, pool.map(lambda c: attempt(*c), cases), strict=True):
                print(case, outcomes)
                # The writer cannot always know, but it never gets wrong data.
                own = outcomes.pop(writer)
                assert isinstance(own, ucc_safe.BootstrapError) or own == answer(3)
                assert_all_blame(outcomes, [writer], f"record of rank {writer}")

    apart(body)


def test_a_value_replayed_from_another_round_is_an_error(apart):
    def body():
        store, written = MinimalStore(), []

        def stutter(key, value):
            written.append(value)
            return written[:2][-1]

        outcomes = meet([Client(store), Client(store, stutter), Client(store)], timeout=10)
        assert_all_blame(outcomes, [1], "another round")

    apart(body)


@pytest.mark.parametrize(
    ("absent", "words"), [([0], "rank 0"), ([4], "rank 4"), ([1, 2, 3], "ranks 1, 2 and 3")]
)
def test_absent_ranks_are_named_by_the_timeout(apart, absent, words):
    def body():
        claims = [(rank, 5) for rank in range(5) if rank not in absent]
        start = time.monotonic()
        outcomes = meet([dist.HashStore()] * len(claims), claims, timeout=0.7)
        assert 0.7 <= time.monotonic() - start < 6
        assert_all_blame(outcomes, absent, f"{words} did not arrive")

    apart(body)


@pytest.mark.parametrize("ranks", [[0, 1, 1], [0, 0, 2]])
def test_a_rank_claimed_twice_is_named(apart, ranks):
    def body():
        outcomes = meet([dist.HashStore()] * 3, [(rank, 3) for rank in ranks], timeout=10)
        assert_all_blame(outcomes, [ranks[1]], f"rank {ranks[1]} is claimed twice")

    apart(body)


@pytest.mark.parametrize(("sizes", "odd"), [([3, 3, 4], 2), ([3, 2, 3], 1), ([4, 3, 3], 0)])
def test_a_rank_with_another_size_is_named(apart, sizes, odd):
    def body():
        outcomes = meet([dist.HashStore()] * 3, list(enumerate(sizes)), timeout=10)
        assert_all_blame(outcomes, [odd], "disagree on its size")

    apart(body)


def test_a_store_that_raises_is_quoted(apart):
    def refuse(key, value):
        raise OSError("the disk is full")

    def body():
        (outcome,) = meet([Client(MinimalStore(), refuse)], [(0, 2)])
        assert isinstance(outcome, ucc_safe.BootstrapError) and "the disk is full" in str(outcome)

    apart(body)


def test_init_on_a_python_store_that_the_caller_drops(run, engine):
    def body(me):
        me.init(store=Client(dist.FileStore(str(me.folder / "keys"), me.size)))
        check_sum()
        check_sum(dist.new_group())

    run(body, engine=engine, init=False)


def test_init_again_on_the_same_store(run, engine):
    def body(me):
        store = dist.FileStore(str(me.folder / "keys"), me.size)
        for attempt in range(3):
            time.sleep(0.05 if me.rank == attempt else 0)
            me.init(store=store)
            check_sum(dist.new_group())
            dist.destroy_process_group()

    run(body, 3, engine=engine, init=False)


def test_a_failed_init_can_be_tried_again(run):
    def body(me):
        store = dist.FileStore(str(me.folder / "keys"), me.size)
        if me.rank != 1:
            with pytest.raises(ucc_safe.BootstrapError, match="rank 1 did not arrive") as caught:
                me.init(store=store, timeout=1)
            assert caught.value.ranks == [1] and not dist.is_initialized()
        me.meet()
        me.init(store=store)
        check_sum()

    run(body, 3, init=False)
