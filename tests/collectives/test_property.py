"""Seeded random calls, compared bit for bit with one process.

All ranks draw the same calls, and each its own strides. A failure names the seed of its call.
"""

import os
import random

import pytest
import torch
import torch.distributed as dist

import reference
from reference import assert_same_bits, reduced

FIRST_SEED = int(os.environ.get("PROPERTY_SEED", "0"))
KIB = 1024


def boundaries(engine, size):
    """The byte counts at which an engine changes its algorithm, or begins another piece."""
    if engine == "shm":
        cell = min(512 * KIB // max(size - 1, 1) // 64 * 64, 256 * KIB)
        return [32 * KIB // size, 32 * KIB, 64 * KIB, cell, 256 * KIB, cell * size]
    check = [4 * KIB, 8 * KIB // size, 8 * KIB]
    return [*check, 16 * KIB, 64 * KIB // size, 64 * KIB * size, 255 * KIB, 512 * KIB, 4096 * KIB]


def lay_out(values, layout):
    """Returns a view with these values, and all the memory that it lies in."""
    count = values.numel()
    step = 2 if layout == "gaps" else 1
    memory = torch.ones((step * count + 2) * values.itemsize, dtype=torch.uint8).view(values.dtype)
    flat = memory[1:-1:step] if layout != "plain" else memory[:count]
    if layout == "reversed":
        view = flat.view(values.shape[::-1]).permute(*reversed(range(values.dim())))
    else:
        view = flat.view(values.shape)
    return view.copy_(values), memory


class Case:
    """One call as one rank sees it."""

    def __init__(self, seed, group, engine):
        self.seed, self.group = seed, group
        self.rank, self.size = group.rank(), group.size()
        self.ranks = range(self.size)
        self.shared = random.Random(seed)
        self.own = random.Random(f"{seed} {self.rank}")
        self.call = self.shared.choice(REDUCTIONS + MOVES)
        reduces = self.call in REDUCTIONS
        self.dtype = self.shared.choice(reference.REDUCIBLE if reduces else reference.MOVABLE)
        self.op_name = self.shared.choice(reference.operators(self.dtype)) if reduces else "SUM"
        self.factors = [self.shared.uniform(-2, 2) for _ in self.ranks]
        self.op = reference.reduce_op(self.op_name, self.factors[self.rank])
        self.root = self.shared.randrange(self.size)
        self.count = self.draw_count(boundaries(engine, self.size))
        self.options = {"group": group, "async_op": self.own.random() < 0.5}
        self.expectations = []

    def __str__(self):
        return (
            f"seed {self.seed}: {self.call.__name__}({self.op_name}) of {self.count} x {self.dtype}"
            f" among {self.size}, root {self.root}, async {self.options['async_op']}"
        )

    def draw_count(self, edges):
        if self.shared.random() < 0.7:
            return self.shared.choice(
                [0, 1, 2, 3, self.shared.randrange(2 ** (self.seed % 12) + 1)]
            )
        edge = self.shared.choices(edges, [edge**-0.7 for edge in edges])[0]
        return edge // self.dtype.itemsize + self.shared.choice([-1, 0, 1, 67])

    def uneven(self):
        counts = [0, 1, self.count // 2, self.count, self.count + 1]
        return [self.shared.choice(counts) for _ in self.ranks]

    def data(self, count, *key):
        return reference.sample(count, self.dtype, self.seed, *key)

    def total(self, count, *key):
        parts = [self.data(count, rank, *key) for rank in self.ranks]
        return reduced(parts, self.op_name, self.factors)

    def tensor(self, before, after=None, *, flat=False):
        """A tensor that holds `before`, and must end up with `after` and nothing else changed."""
        count = before.numel()
        agreed = random.Random(f"{self.seed} {count}")  # Only a flat tensor fits other shapes.
        rows = agreed.choice([rows for rows in (1, 2, 3, 5, 8) if count % rows == 0])
        shape = (count,) if flat else self.own.choice([(rows, count // rows), (count, 1, 1)])
        layout = self.own.choice(["plain", "plain", "offset", "gaps", "reversed"])
        view, memory = lay_out(before.view(shape), layout)
        self.expectations.append((memory, (before if after is None else after).view(shape), layout))
        return view

    def output(self, after, **options):
        blank = torch.zeros(after.numel(), dtype=after.dtype)
        return self.tensor(blank, after, **options)

    def check(self):
        for memory, after, layout in self.expectations:
            assert_same_bits(memory, lay_out(after, layout)[1])


def all_reduce(c):
    return dist.all_reduce(c.tensor(c.data(c.count, c.rank), c.total(c.count)), c.op, **c.options)


def reduce(c):
    tensor = c.tensor(c.data(c.count, c.rank), c.total(c.count) if c.rank == c.root else None)
    return dist.reduce(tensor, group_dst=c.root, op=c.op, **c.options)


def reduce_scatter(c):
    counts = c.uneven()
    inputs = [c.tensor(c.data(counts[to], c.rank, to)) for to in c.ranks]
    return dist.reduce_scatter(c.output(c.total(counts[c.rank], c.rank)), inputs, c.op, **c.options)


def reduce_scatter_single(c):
    whole = c.tensor(torch.cat([c.data(c.count, c.rank, to) for to in c.ranks]), flat=True)
    output = c.output(c.total(c.count, c.rank))
    return reference.reduce_scatter_single(output, whole, c.op, **c.options)


def broadcast(c):
    tensor = c.tensor(c.data(c.count, c.rank), c.data(c.count, c.root))
    return dist.broadcast(tensor, group_src=c.root, **c.options)


def all_gather(c):
    parts = [c.data(count, rank) for rank, count in enumerate(c.uneven())]
    return dist.all_gather([c.output(part) for part in parts], c.tensor(parts[c.rank]), **c.options)


def all_gather_single(c):
    parts = [c.data(c.count, rank) for rank in c.ranks]
    output = c.output(torch.cat(parts), flat=True)
    return reference.all_gather_single(output, c.tensor(parts[c.rank]), **c.options)


def gather(c):
    outputs = [c.output(c.data(c.count, rank)) for rank in c.ranks] if c.rank == c.root else None
    return dist.gather(c.tensor(c.data(c.count, c.rank)), outputs, group_dst=c.root, **c.options)


def scatter(c):
    inputs = [c.tensor(c.data(c.count, rank)) for rank in c.ranks] if c.rank == c.root else None
    return dist.scatter(c.output(c.data(c.count, c.rank)), inputs, group_src=c.root, **c.options)


def pairs(c):
    counts = [c.uneven() for _ in c.ranks]
    sent = [c.data(counts[c.rank][peer], c.rank, peer) for peer in c.ranks]
    return sent, [c.data(counts[peer][c.rank], peer, c.rank) for peer in c.ranks]


def all_to_all(c):
    sent, due = pairs(c)
    return dist.all_to_all([c.output(t) for t in due], [c.tensor(t) for t in sent], **c.options)


def all_to_all_single(c):
    sent, due = pairs(c)
    tensors = c.output(torch.cat(due), flat=True), c.tensor(torch.cat(sent), flat=True)
    splits = [len(t) for t in due], [len(t) for t in sent]
    return dist.all_to_all_single(*tensors, *splits, **c.options)


def send_and_recv(c):
    sent, due = pairs(c)
    tag = c.seed % 2**31
    posts = [(c.group.send, c.tensor(sent[peer]), peer) for peer in c.ranks]
    posts += [(c.group.recv, c.output(due[peer]), peer) for peer in c.ranks]
    c.own.shuffle(posts)
    return [post([tensor], peer, tag) for post, tensor, peer in posts]


REDUCTIONS = [all_reduce, all_reduce, reduce, reduce_scatter, reduce_scatter_single]
MOVES = [
    *(broadcast, all_gather, all_gather_single, gather, scatter),
    *(all_to_all, all_to_all_single, send_and_recv),
]


def draw_and_check(me, engine, seeds):
    everyone = list(range(me.size))
    members = [everyone[1:], everyone[::2], [me.size - 1]]
    groups = [dist.group.WORLD] * 2 + [dist.new_group(ranks) for ranks in members]
    checked = 0
    # Several calls, on several groups, are in flight at once.
    for start in range(0, len(seeds), 4):
        flying = []
        try:
            for seed in seeds[start : start + 4]:
                group = groups[seed % len(groups)]
                if group != dist.GroupMember.NON_GROUP_MEMBER:
                    case = Case(seed, group, engine)
                    works = case.call(case)
                    flying.append((case, works if isinstance(works, list) else [works]))
            for case, works in reversed(flying):
                for work in filter(None, works):
                    work.wait()
                case.check()
                checked += 1
        except Exception as error:
            raise AssertionError(str(case)) from error
    return checked


@pytest.mark.parametrize(("size", "checks"), [(3, "1"), (4, "0")])
def test_random_calls(run, engine, size, checks):
    first = FIRST_SEED + 1000 * size + 100_000 * ["shm", "ucc", "gloo"].index(engine)
    seeds = range(first, first + 250)
    env = {"UCC_SAFE_CHECKS": checks}
    outcome = run(lambda me: draw_and_check(me, engine, seeds), size, engine=engine, env=env)
    assert min(outcome.values) >= len(seeds) * 0.4


@pytest.mark.slow
@pytest.mark.parametrize("size", [2, 5, 11])
def test_many_random_calls(run, engine, size):
    seeds = range(FIRST_SEED, FIRST_SEED + 6000 // size)
    outcome = run(lambda me: draw_and_check(me, engine, seeds), size, engine=engine, limit=280)
    assert min(outcome.values) >= len(seeds) * 0.4


@pytest.mark.parametrize("size", [2, 3])
def test_one_element_past_every_boundary(run, engine, size):
    """The draws above seldom reach the largest boundaries, so each gets its turn here."""

    class Fixed(Case):
        def data(self, count, *key):
            return torch.arange(count, dtype=self.dtype) * (1 + key[0]) + sum(key[1:])

        def uneven(self):
            return [self.count - rank % 2 for rank in self.ranks]

        def tensor(self, before, after=None, **_):
            self.expectations.append((before.clone(), before if after is None else after))
            return self.expectations[-1][0]

        def check(self):
            assert all(torch.equal(*pair) for pair in self.expectations), str(self)

    def body(me):
        for edge in boundaries(engine, size):
            for call in (all_reduce, reduce, reduce_scatter, broadcast, all_gather, all_to_all):
                case = Fixed(edge, dist.group.WORLD, engine)
                case.call, case.dtype, case.count = call, torch.int64, edge // 8 + 1
                case.op_name, case.op = "SUM", dist.ReduceOp.SUM
                case.options["async_op"] = False
                call(case)
                case.check()

    run(body, size, engine=engine)
