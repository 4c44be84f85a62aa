"""The memory limit of an allreduce. Nothing is exchanged, so there is no result to check."""

from functools import partial

import torch
from torch import Tensor

from runner.backends.base import Backend, Call
from runner.cases import Case
from runner.world import World


class LocalAdd(Backend):
    def __init__(self, world: World) -> None:
        self._world = world

    def describe(self) -> str:
        return "a local `x += y`, on every rank at once"

    def barrier(self) -> None:
        self._world.gather(None)

    def bind(self, case: Case, source: Tensor, target: Tensor) -> Call:
        return partial(target.add_, torch.ones_like(target))
