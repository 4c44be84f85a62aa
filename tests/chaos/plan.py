"""What a seed stands for. Seeds are kept as tests, so a change here changes what those test."""

import random
from dataclasses import dataclass, replace

KINDS = ["all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter", "all_to_all"]
KINDS += ["gather", "scatter", "barrier", "ring"]
DTYPES = ["float32", "float64", "float16", "bfloat16", "int64", "int32", "uint8"]
FAULTS = {"kill": 30, "freeze": 12, "exception": 12, "crash": 6, "mismatch": 12, "abort": 10}
FAULTS |= {"partition": 10, "none": 4}
LOSSES = ("kill", "freeze", "exception", "crash", "partition")
SILENCES = ("freeze", "partition")
VARIANTS = {"mismatch": ["shape", "write"], "exception": ["sys.exit"], "partition": ["resets"]}
FIRST_SEED_WITH_VARIANTS = 10_000

INIT = -1  # Steps count from 0, and the one past the last is the teardown.
PEER_TIMEOUT = 2.0


@dataclass(frozen=True)
class Step:
    kind: str  # One of KINDS, or "new_group".
    group: int
    count: int = 1
    dtype: str = "float32"
    op: str = "SUM"
    root: int = 0
    is_async: bool = False
    shape: tuple = (-1,)


@dataclass(frozen=True)
class Fault:
    kind: str
    rank: int
    step: int
    delay: float  # From the start of that step.


@dataclass(frozen=True)
class Plan:
    seed: int
    size: int
    engines: str
    store: str  # "file", or "tcp" for one that rank 0 hosts.
    far: tuple  # The ranks on a second host.
    groups: tuple  # The first is the world.
    steps: tuple
    fault: Fault
    shrinks: bool
    second: Fault | None  # A loss during the shrink.
    variant: str = ""  # One of VARIANTS.
    jitter: float = 0  # The longest stall of a rank or of the fault, which differs on every run.

    @property
    def timeout(self):
        # Only this names a rank that is lost before it has introduced itself.
        return 5 if self.fault.step == INIT else 25

    @property
    def has_silence(self):
        return any(fault and fault.kind in SILENCES for fault in (self.fault, self.second))

    def step_of(self, rank, number):
        step = self.steps[number]
        if (self.variant, self.fault.step) == ("shape", number):
            shape = (3, -1) if rank == self.fault.rank else (2, -1)
            kind = step.kind if step.kind in ("broadcast", "reduce") else "all_reduce"
            return replace(step, kind=kind, count=6 * step.count, shape=shape)
        if (self.variant, self.fault.step) == ("write", number):
            return replace(step, kind="all_reduce", is_async=True)
        if (self.fault.kind, self.fault.rank, self.fault.step) != ("mismatch", rank, number):
            return step
        if step.kind == "barrier":
            return replace(step, kind="all_reduce")
        return [
            replace(step, count=step.count + 1),
            replace(step, dtype="int8"),
            replace(step, kind="barrier"),
        ][self.seed % 3]

    def __str__(self):
        where = {INIT: "init", len(self.steps): "teardown"}.get(self.fault.step)
        return (
            f"seed {self.seed}: {self.size} ranks, {self.engines}, {self.store} store"
            + (f", far {self.far}" if self.far else "")
            + f", {self.variant or self.fault.kind} of rank {self.fault.rank} in "
            + (where or f"step {self.fault.step} ({self.steps[self.fault.step].kind})")
            + (", shrink" if self.shrinks else "")
            + (f", {self.second.kind} of rank {self.second.rank}" if self.second else "")
        )


def make_plan(seed):
    dice = random.Random(seed)
    size = dice.choices(range(2, 9), [26, 32, 20, 11, 5, 3, 3])[0]
    kind = dice.choices(list(FAULTS), list(FAULTS.values()))[0]
    far = ()
    if kind == "partition" or dice.random() < 0.06:
        far = tuple(sorted(dice.sample(range(1, size), dice.randint(1, size - 1))))
    engines = dice.choices(["shm,ucc", "ucc", "gloo", "shm,gloo"], [50, 15, 20, 15])[0]
    groups, steps = _make_program(dice, size)
    fault = _make_fault(dice, kind, size, groups, steps)
    shrinks = kind in LOSSES and 0 <= fault.step < len(steps) and dice.random() < 0.4
    second = None
    if shrinks and kind != "partition" and dice.random() < 0.5:
        second_kind = dice.choice(["kill", "kill", "freeze"])
        # Enough remain for a majority, whichever loss they hear of first.
        if size - 2 > [kind, second_kind].count("freeze"):
            rank = dice.choice([rank for rank in range(size) if rank != fault.rank])
            second = Fault(second_kind, rank, 0, _delay(dice, 0.3))
    store = dice.choice(["file", "tcp"])
    has_variant = seed >= FIRST_SEED_WITH_VARIANTS and dice.random() < 0.5
    variant = dice.choice(VARIANTS.get(kind, [""])) if has_variant else ""
    return Plan(seed, size, engines, store, far, groups, steps, fault, shrinks, second, variant)


def _make_program(dice, size):
    groups, steps = [tuple(range(size))], []
    for number in range(dice.randint(3, 16)):
        if number > 0 and len(groups) < 3 and dice.random() < 0.12:
            groups.append(tuple(sorted(dice.sample(range(size), dice.randint(1, size)))))
            steps.append(Step("new_group", len(groups) - 1))
            continue
        group = dice.randrange(len(groups))
        step = Step(
            kind=dice.choice(KINDS) if number > 0 else "all_reduce",
            group=group,
            count=dice.choices([1, 7, 300, 5000, 70_001], [3, 3, 3, 2, 1])[0],
            dtype=dice.choice(DTYPES),
            op=dice.choice(["SUM", "MAX", "MIN"]),
            root=dice.choice(groups[group]),
            is_async=dice.random() < 0.4,
        )
        steps.append(step)
    return tuple(groups), tuple(steps)


def _make_fault(dice, kind, size, groups, steps):
    if kind == "mismatch":
        number = dice.choice(
            [
                number
                for number, step in enumerate(steps)
                if step.kind not in ("new_group", "ring") and len(groups[step.group]) > 1
            ]
        )
        return Fault(kind, dice.choice(groups[steps[number].group]), number, 0)
    number = dice.choices([INIT, dice.randrange(len(steps)), len(steps)], [15, 75, 10])[0]
    if kind == "abort":
        number = max(number, 0)
    founds = number == INIT or (number < len(steps) and steps[number].kind == "new_group")
    return Fault(kind, dice.randrange(size), number, _delay(dice, 0.4 if founds else 0.003))


def _delay(dice, longest):
    return longest * 0.01 ** dice.random()
