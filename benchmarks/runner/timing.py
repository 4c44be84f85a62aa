"""Checks and times one case on one backend. Every rank calls these alike."""

import functools
import importlib
import itertools
import math
import statistics
import time
from types import ModuleType

import torch

from runner.backends.base import Backend, Call
from runner.buffers import Buffers
from runner.cases import Case
from runner.world import World

BATCHES = 5
BATCH_MICROSECONDS = 10_000


class Trial:
    def __init__(self, world: World, backend: Backend, case: Case, in_place: bool) -> None:
        self._world = world
        self._backend = backend
        self._buffers = Buffers(case, world, in_place)
        self._buffers.fill()
        self._call = backend.bind(case, self._buffers.input, self._buffers.output)

    def count_wrong(self, calls: int) -> int:
        """The wrong elements of all ranks, over so many calls."""
        wrong = 0
        for _ in range(calls):
            self._buffers.fill()
            self._call()
            wrong += self._buffers.count_wrong()
        return sum(self._world.gather(wrong))

    def mean_time(self, calls: int, warmup: int, blocking: int) -> float:
        """This rank's microseconds a call. `blocking` is -z of nccl-tests."""

        def call_and_wait() -> None:
            self._call()
            self._world.synchronize()
            if blocking == 1:
                self._backend.barrier()
                self._world.synchronize()

        for _ in range(warmup):
            self._call()
        if blocking == 3:
            return statistics.mean(self._time(1) for _ in range(calls))
        return self._time(calls, call_and_wait if blocking else None)

    def steady_time(self) -> float:
        """Microseconds of a typical call on the slowest rank, in the median of a few batches."""
        # A call on a GPU returns before it is done, so only a whole batch can be timed.
        batch = self._time if self._world.device.type == "cuda" else self._time_median
        calls = 1
        while True:
            each = median_of_slowest(self._world, [batch(calls) for _ in range(BATCHES)])
            # Batches that are too short mostly time the ranks' uneven start. They warm up.
            if calls * each >= BATCH_MICROSECONDS / 2:
                return each
            calls = math.ceil(BATCH_MICROSECONDS / each)

    def _time(self, calls: int, call: Call | None = None) -> float:
        self._backend.barrier()
        clock = _time_on_gpu if self._world.device.type == "cuda" else _time_on_host
        return clock(call or self._call, calls) / calls

    def _time_median(self, calls: int) -> float:
        """On few cores some of Gloo's calls stall for milliseconds: a mean would flatter us."""
        self._backend.barrier()
        return median_call(self._call, calls)


def median_call(call: Call, calls: int) -> float:
    """The microseconds for which the median call keeps the host."""
    clock = time.perf_counter
    marks = [clock()]
    for _ in range(calls):
        call()
        marks.append(clock())
    return statistics.median(end - start for start, end in itertools.pairwise(marks)) * 1e6


def median_of_slowest(world: World, times: list[float]) -> float:
    """The median of `times`, each taken from the rank on which it was longest."""
    ranks = world.gather(times)
    return statistics.median(max(rank[index] for rank in ranks) for index in range(len(times)))


def describe_clock(device: torch.device) -> str:
    return "CUDA events" if device.type == "cuda" and _cupy() else "the host's clock"


def _time_on_host(call: Call, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        call()
    return (time.perf_counter() - start) * 1e6


def _time_on_gpu(call: Call, calls: int) -> float:
    torch.cuda.synchronize()
    cupy = _cupy()
    if cupy is None:
        return _time_on_host(call, calls) + _time_on_host(torch.cuda.synchronize, 1)
    # Every call is ordered on torch's default stream, which is CUDA's null stream.
    stream = cupy.cuda.Stream.null
    start, end = cupy.cuda.Event(), cupy.cuda.Event()
    start.record(stream)
    for _ in range(calls):
        call()
    end.record(stream)
    end.synchronize()
    return float(cupy.cuda.get_elapsed_time(start, end)) * 1e3


@functools.cache
def _cupy() -> ModuleType | None:
    try:
        return importlib.import_module("cupy")
    except ImportError:
        return None
