"""What the ranks of a job do."""

import gc
import time
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from comparison.model import Reading, Row
from runner.backends import open_backend
from runner.backends.base import Backend
from runner.cases import Case
from runner.flags import format_size
from runner.timing import Trial, median_of_slowest
from runner.world import World

TRAINING_STEP = "DDP step"
LAYERS, WIDTH, TOKENS = 6, 512, 4


def time_calls(name: str, cases: Sequence[Case], world: World) -> Reading:
    backend = open_backend(name, world)
    reading = Reading(backend.describe(), _time_cases(world, backend, cases, check=name != "add"))
    backend.close()
    return reading


def time_groups(name: str, cases: Sequence[Case], world: World) -> Reading:
    """Making a group counts up to the end of its first call, since a backend may connect late."""
    world.gather(None)
    start = time.perf_counter()
    backend = open_backend(name, world)
    first = max(world.gather((time.perf_counter() - start) * 1e6))
    times = _time_cases(world, backend, cases, check=True)

    def make_group() -> None:
        dist.all_reduce(torch.zeros(1), group=dist.new_group(timeout=world.timeout))

    times[Row(world.size, "init_process_group")] = first
    times[Row(world.size, "new_group")] = _time_steps(world, backend, make_group, 3, warmup=0)
    reading = Reading(backend.describe(), times)
    backend.close()
    return reading


def time_training(name: str, world: World) -> Reading:
    backend = open_backend(name, world)
    reading = Reading(backend.describe(), _time_ddp(world, backend))
    # A DDP model that outlives its group destroys Gloo while it holds the GIL, which can deadlock.
    gc.collect()
    backend.close()
    return reading


def _time_ddp(world: World, backend: Backend) -> dict[Row, float]:
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(WIDTH, 8, dropout=0) for _ in range(LAYERS))
    model = nn.Sequential(*layers)
    inputs, targets = torch.randn(2, TOKENS, world.size, WIDTH)
    mine = slice(world.rank, world.rank + 1)
    replica = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def backward() -> None:
        torch.autograd.backward(nn.functional.mse_loss(replica(inputs[:, mine]), targets[:, mine]))

    def step() -> None:
        backward()
        optimizer.step()
        optimizer.zero_grad()

    # DDP rebuilds its buckets in the second step.
    times = {Row(world.size, TRAINING_STEP): _time_steps(world, backend, step, 12, warmup=3)}

    whole_loss = nn.functional.mse_loss(model(inputs), targets)
    expected = torch.autograd.grad(whole_loss, list(model.parameters()))
    backward()
    for parameter, gradient in zip(model.parameters(), expected, strict=True):
        assert parameter.grad is not None
        if not (parameter.grad - gradient).norm() <= 0.01 * gradient.norm():
            raise ArithmeticError("DDP's gradients differ from those of the whole batch")

    with replica.no_sync():
        alone = _time_steps(world, backend, step, 6, warmup=1)
    times[Row(world.size, "step without communication")] = alone
    return times


def _time_cases(
    world: World, backend: Backend, cases: Sequence[Case], check: bool
) -> dict[Row, float]:
    times = {}
    for case in filter(backend.supports, cases):
        trial = Trial(world, backend, case, case.collective.placements[0])
        if check and (wrong := trial.count_wrong(1)):
            call = f"{case.name} of {format_size(case.size)} of {case.dtype}"
            raise ArithmeticError(f"{call} gave {wrong} wrong elements")
        times[Row(case.ranks, case.name, case.size or None)] = trial.steady_time()
        del trial  # frees its buffers before the next are made
    return times


def _time_steps(
    world: World, backend: Backend, step: Callable[[], None], steps: int, warmup: int
) -> float:
    times = []
    for _ in range(warmup + steps):
        backend.barrier()
        start = time.perf_counter()
        step()
        times.append((time.perf_counter() - start) * 1e6)
    return median_of_slowest(world, times[warmup:])
