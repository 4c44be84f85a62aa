"""Runs a list of cases on each backend in turn. Rank 0 reports."""

import statistics
from collections.abc import Callable
from dataclasses import asdict, dataclass
from operator import itemgetter
from pathlib import Path

from runner import progress, record, table, targets
from runner.backends import open_backend
from runner.backends.base import Backend
from runner.cases import Case
from runner.flags import MIB, format_size
from runner.table import Line, Timing
from runner.timing import Trial, describe_clock
from runner.world import World

# How the ranks' times become one, by -a of nccl-tests.
AVERAGES: list[Callable[[list[float]], float]] = [itemgetter(0), statistics.mean, min, max]


@dataclass(frozen=True)
class Sweep:
    cases: list[Case]
    backends: list[str]
    calls: int | None
    warmup: int | None
    checks: int
    average: int
    blocking: int
    json: Path | None

    def run(self, world: World) -> int:
        """Returns the number of wrong elements."""
        say = progress.say if world.rank == 0 else _ignore
        show = progress.show if world.rank == 0 else _ignore
        collective = self.cases[0].name
        device = world.describe_device()
        clock = describe_clock(world.device)
        say(f"# {collective}, ranks: {world.size}, device: {device}, timed by {clock}")
        say(f"# {record.describe_machine()}")
        if shared_gpu := world.shares_gpus():
            say(record.SHARED_GPU)

        routes: dict[str, str] = {}
        results: dict[str, list[Line]] = {}
        for name in self.backends:
            show(f"starting {name}")
            backend = open_backend(name, world)
            routes[name] = backend.describe()
            say(table.header(f"{name}: {routes[name]}"))
            lines = results[name] = []
            for index, case in enumerate(self.cases):
                show(f"{name}: {format_size(case.size)} ({index + 1} of {len(self.cases)})")
                if backend.supports(case):
                    lines.append(self._measure(world, backend, case))
                    say(table.row(lines[-1]))
            say(table.footer(lines, skipped=len(self.cases) - len(lines)))
            backend.close()
        if len(results) > 1:
            say(table.side_by_side(results))
        if {"ucc_safe", "nccl"} <= results.keys():
            say(targets.describe(results["ucc_safe"], results["nccl"]))

        if self.json and world.rank == 0:
            runs = [
                {"backend": name, "route": routes[name], "results": [*map(_as_json, lines)]}
                for name, lines in results.items()
            ]
            record.write(
                self.json,
                collective,
                ranks=world.size,
                device=device,
                clock=clock,
                shared_gpu=shared_gpu,
                average=self.average,
                blocking=self.blocking,
                runs=runs,
            )
        return sum(line.wrong for lines in results.values() for line in lines)

    def _measure(self, world: World, backend: Backend, case: Case) -> Line:
        calls = self.calls or min(max(20, 64 * MIB // max(1, case.size)), 400)
        warmup = max(1, calls // 10) if self.warmup is None else self.warmup
        timings = {}
        for in_place in case.collective.placements:
            trial = Trial(world, backend, case, in_place)
            mine = trial.mean_time(calls, warmup, self.blocking)
            micros = AVERAGES[self.average](world.gather(mine))
            wrong = trial.count_wrong(self.checks) if self.checks else None
            del trial  # frees its buffers before the next are made
            timings[in_place] = Timing(
                micros, case.algorithm_bandwidth(micros), case.bus_bandwidth(micros), wrong
            )
        return Line(case, calls, timings)


def _ignore(text: str) -> None:
    pass


def _as_json(line: Line) -> dict[str, object]:
    case = line.case
    timings = {in_place: asdict(timing) for in_place, timing in line.timings.items()}
    return {
        "size": case.size,
        "count": case.count,
        "type": case.dtype,
        "redop": case.operator if case.collective.reduces else None,
        "root": case.root if case.collective.rooted else None,
        "calls": line.calls,
        "out_of_place": timings.get(False),
        "in_place": timings.get(True),
    }
