"""What can be measured, with the sizes and bandwidth formulas of nccl-tests. Needs no torch."""

from collections.abc import Callable
from dataclasses import dataclass

OPERATORS = ("sum", "prod", "min", "max", "avg")
ITEM_SIZES = {
    "int8": 1,
    "uint8": 1,
    "int32": 4,
    "int64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
}


@dataclass(frozen=True)
class Collective:
    bus_factor: Callable[[int], float]
    splits_input: bool = False  # the input holds one piece for each rank
    splits_output: bool = False
    reduces: bool = False
    rooted: bool = False
    # Whether it is timed in place; first the way that torch programs usually call it.
    placements: tuple[bool, ...] = (False,)

    @property
    def splits(self) -> bool:
        return self.splits_input or self.splits_output


def _others_share(ranks: int) -> float:
    return (ranks - 1) / ranks


COLLECTIVES = {
    "allreduce": Collective(lambda n: 2 * _others_share(n), reduces=True, placements=(True, False)),
    "allgather": Collective(_others_share, splits_output=True, placements=(False, True)),
    "reduce_scatter": Collective(
        _others_share, splits_input=True, reduces=True, placements=(False, True)
    ),
    "alltoall": Collective(_others_share, splits_input=True, splits_output=True),
    "broadcast": Collective(lambda _: 1, rooted=True, placements=(True, False)),
    "reduce": Collective(lambda _: 1, reduces=True, rooted=True, placements=(True,)),
    "gather": Collective(_others_share, splits_output=True, rooted=True),
    "scatter": Collective(_others_share, splits_input=True, rooted=True),
    "sendrecv": Collective(lambda _: 1),
    "barrier": Collective(lambda _: 0),
}


@dataclass(frozen=True)
class Case:
    """One call to time. `count` is the number of elements in one piece."""

    name: str
    ranks: int
    count: int
    dtype: str = "float32"
    operator: str = "sum"
    root: int = 0

    @classmethod
    def of_size(cls, name: str, ranks: int, size: int, dtype: str = "float32") -> "Case":
        """The largest case within `size` bytes, but with at least one element in each piece."""
        count = 0 if name == "barrier" else max(1, size // cls(name, ranks, 1, dtype).size)
        return cls(name, ranks, count, dtype)

    @classmethod
    def as_nccl_tests(
        cls, name: str, ranks: int, size: int, dtype: str, operator: str, root: int
    ) -> "Case":
        """nccl-tests rounds down, even to nothing, and a split buffer's pieces to 16 bytes."""
        piece = size // ranks // 16 * 16 if COLLECTIVES[name].splits else size
        return cls(name, ranks, piece // ITEM_SIZES[dtype], dtype, operator, root)

    @property
    def collective(self) -> Collective:
        return COLLECTIVES[self.name]

    @property
    def size(self) -> int:
        """The bytes of the whole buffer."""
        return self.count * ITEM_SIZES[self.dtype] * (self.ranks if self.collective.splits else 1)

    def algorithm_bandwidth(self, microseconds: float) -> float:
        """In GB/s."""
        return self.size / microseconds / 1e3

    def bus_bandwidth(self, microseconds: float) -> float:
        """In GB/s."""
        return self.algorithm_bandwidth(microseconds) * self.collective.bus_factor(self.ranks)
