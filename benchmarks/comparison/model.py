"""A part of the comparison is one table: columns that are measured, and how they compare."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from runner.ranks import Job


class Row(NamedTuple):
    ranks: int
    call: str
    size: int | None = None


class Reading(NamedTuple):
    """What one job found."""

    route: str
    microseconds: dict[Row, float]


@dataclass
class Column:
    backend: str
    jobs: Sequence[Job[Reading]]
    route: str = ""
    failure: str | None = None
    rounds: dict[Row, list[float]] = field(default_factory=dict)

    def time(self, row: Row) -> float | None:
        return statistics.median(self.rounds[row]) if row in self.rounds else None


@dataclass(frozen=True)
class Comparison:
    """Column `left` against column `right`.

    A speedup is their ratio, which a target bounds from below. A cost is their ratio and an
    excess their difference, both bounded from above.
    """

    left: str
    right: str
    target: Callable[[Row], float | None] = lambda _: None
    kind: Literal["speedup", "cost", "excess"] = "speedup"

    @property
    def title(self) -> str:
        return f"{self.left} {'-' if self.kind == 'excess' else '/'} {self.right}"


class Verdict(NamedTuple):
    value: float
    target: float | None
    holds: bool | None


@dataclass
class Part:
    title: str
    columns: dict[str, Column]
    comparisons: list[Comparison]

    @property
    def rows(self) -> list[Row]:
        return list(dict.fromkeys(row for c in self.columns.values() for row in c.rounds))

    def keep(self, wanted: Callable[[str], bool]) -> None:
        """Drops the columns of other backends, and the comparisons that need them."""
        self.columns = {name: c for name, c in self.columns.items() if wanted(c.backend)}
        self.comparisons = [c for c in self.comparisons if {c.left, c.right} <= set(self.columns)]

    def judge(self, comparison: Comparison) -> dict[Row, Verdict]:
        """Compares within each round, where both saw the same machine, and takes the median."""
        left, right = self.columns[comparison.left].rounds, self.columns[comparison.right].rounds
        verdicts = {}
        for row in filter(right.__contains__, left):
            pairs = zip(left[row], right[row], strict=True)
            is_excess = comparison.kind == "excess"
            value = statistics.median(a - b if is_excess else a / b for a, b in pairs)
            target, holds = comparison.target(row), None
            if target is not None:
                holds = value >= target if comparison.kind == "speedup" else value <= target
            verdicts[row] = Verdict(value, target, holds)
        return verdicts


def by_size(targets: Mapping[int, float]) -> Callable[[Row], float | None]:
    return lambda row: targets.get(row.size or 0)
