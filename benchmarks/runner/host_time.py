"""Times how long all_reduce keeps the host, on ucc_safe and a peer in turn. Rank 0 reports."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch import Tensor

from runner import progress, record
from runner.backends import open_backend
from runner.buffers import Buffers
from runner.cases import Case
from runner.flags import format_size
from runner.timing import median_call, median_of_slowest
from runner.world import World


def _blocking(tensor: Tensor, group: dist.ProcessGroup) -> None:
    dist.all_reduce(tensor, group=group)


def _async(tensor: Tensor, group: dist.ProcessGroup) -> None:
    work = dist.all_reduce(tensor, group=group, async_op=True)
    assert work is not None
    work.wait()


STYLES = {"blocking": _blocking, "async+wait": _async}


@dataclass(frozen=True)
class HostTime:
    peer: str
    size: int
    calls: int
    rounds: int
    json: Path | None

    def run(self, world: World) -> int:
        """Returns the number of wrong elements."""
        backend = open_backend("ucc_safe", world)
        groups = {
            "ucc_safe": dist.group.WORLD,
            self.peer: dist.new_group(backend=self.peer, timeout=world.timeout),
        }
        case = Case.of_size("allreduce", world.size, self.size)
        buffers = Buffers(case, world, in_place=True)
        times: dict[str, dict[str, float]] = {}
        wrong = 0
        for style, function in STYLES.items():
            calls = {name: partial(function, buffers.output, groups[name]) for name in groups}
            turns: dict[str, list[float]] = {name: [] for name in groups}
            for _ in range(1 + self.rounds):
                for name, call in calls.items():
                    # The checked call also lines the ranks up.
                    buffers.fill()
                    call()
                    wrong += buffers.count_wrong()
                    turns[name].append(median_call(call, self.calls))
                    # Kernels of two communicators can deadlock if both are in flight.
                    world.synchronize()
            # The first round warms up.
            times[style] = {name: median_of_slowest(world, turns[name][1:]) for name in groups}
        wrong = sum(world.gather(wrong))
        shared_gpu = world.shares_gpus()
        if world.rank == 0:
            self._report(world, case, backend.describe(), shared_gpu, times, wrong)
        backend.close()
        return wrong

    def _report(
        self,
        world: World,
        case: Case,
        route: str,
        shared_gpu: bool,
        times: dict[str, dict[str, float]],
        wrong: int,
    ) -> None:
        device = world.describe_device()
        say = progress.say
        say(f"# all_reduce of {format_size(case.size)}, ranks: {world.size}, device: {device}")
        say(f"# {record.describe_machine()}")
        say(f"# ucc_safe: {route}")
        if shared_gpu:
            say(record.SHARED_GPU)
        say("# The host's time in us for the median call, on the slowest rank.")
        say(f"# {'call':>10} {'ucc_safe':>10} {self.peer:>10}  ucc_safe / {self.peer}")
        results = []
        for style, by_name in times.items():
            ours, theirs = by_name.values()
            say(f"  {style:>10} {ours:10.2f} {theirs:10.2f} {ours / theirs:16.2f}")
            results.append({"call": style, "time_us": by_name, "ratio": ours / theirs})
        if self.json:
            record.write(
                self.json,
                "launch_time",
                ranks=world.size,
                device=device,
                shared_gpu=shared_gpu,
                route=route,
                size=case.size,
                wrong=wrong,
                results=results,
            )
