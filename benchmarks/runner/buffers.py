"""A case's tensors, filled with values whose result is known.

A device only ever copies contiguous bytes for this, so the check trusts none of its kernels.
"""

import torch
from torch import Tensor

from runner.cases import Case
from runner.world import World

# Values repeat with a prime period, so that a misplaced block shows.
PERIOD = 1021
# The elements that the host compares at once: few enough to stay in its cache.
CHUNK = 256 * PERIOD


class Buffers:
    def __init__(self, case: Case, world: World, in_place: bool) -> None:
        self._case = case
        self._rank = world.rank
        self._seed = 0

        def pieces(split: bool) -> Tensor:
            shape = (case.ranks if split else 1, case.count)
            return torch.empty(shape, dtype=getattr(torch, case.dtype), device=world.device)

        collective = case.collective
        self._inputs = pieces(collective.splits_input)
        self._outputs = pieces(collective.splits_output)
        if in_place and collective.splits_input:
            self._outputs = self._inputs[world.rank : world.rank + 1]
        elif in_place and collective.splits_output:
            self._inputs = self._outputs[world.rank : world.rank + 1]
        elif in_place:
            self._outputs = self._inputs
        self.input = self._inputs.view(-1)
        self.output = self._outputs.view(-1)

    def fill(self) -> None:
        """Writes new inputs, and over the outputs a value that is never right."""
        self._seed += 1
        _repeat_over(self.output, torch.tensor([-1]))  # 255 if unsigned
        for index, piece in enumerate(self._inputs):
            _repeat_over(piece, self._values(self._rank, index))

    def count_wrong(self) -> int:
        """How many elements of the output are wrong, after fill() and one call."""
        case = self._case
        if case.name in ("reduce", "gather") and self._rank != case.root:
            return 0
        wrong = 0
        for index, piece in enumerate(self._outputs):
            expected = torch.empty(min(CHUNK, case.count), dtype=piece.dtype)
            _repeat_over(expected, self._expected(index))
            for chunk in piece.split(CHUNK):
                found, wanted = chunk.cpu(), expected[: len(chunk)]
                differing = int((found != wanted).count_nonzero())
                if differing and case.operator == "avg" and found.is_floating_point():
                    # NCCL scales before it adds, rounding each time.
                    close = found.isclose(wanted, rtol=8 * torch.finfo(found.dtype).eps, atol=0)
                    differing = len(found) - int(close.count_nonzero())
                wrong += differing
        return wrong

    def _values(self, rank: int, piece: int) -> Tensor:
        """Whole numbers whose reduction is below 128, and so exact in every type and order."""
        case = self._case
        seed = (self._seed * case.ranks + rank) * case.ranks + piece
        values = torch.randint(128, (PERIOD,), generator=torch.Generator().manual_seed(seed))
        if not case.collective.reduces or case.operator in ("min", "max"):
            return values
        # In a large group, ranks take turns to contribute.
        turn = (torch.arange(PERIOD) + rank) % case.ranks
        if case.operator == "prod":
            return torch.where(turn < 4, 2 + values % 2, 1)
        return torch.where(turn < 8, 1 + values % 15, 0)

    def _expected(self, piece: int) -> Tensor:
        case = self._case
        mine = self._rank if case.collective.splits_input else 0
        if case.collective.splits_output:
            return self._values(piece, mine)
        if not case.collective.reduces:
            sender = case.root if case.collective.rooted else (self._rank - 1) % case.ranks
            return self._values(sender, mine)
        values = torch.stack([self._values(rank, mine) for rank in range(case.ranks)]).double()
        method = {"min": "amin", "max": "amax", "avg": "mean"}.get(case.operator, case.operator)
        reduced: Tensor = getattr(values, method)(0)
        return reduced


def _repeat_over(target: Tensor, values: Tensor) -> None:
    """Copies `values` in once, then doubles them in place, at the speed of the device's memory."""
    done = min(len(values), len(target))
    target[:done].copy_(values[:done].to(target.dtype))
    while more := min(done, len(target) - done):
        target[done : done + more].copy_(target[:more])
        done += more
