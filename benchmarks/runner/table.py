"""The table of nccl-tests. Every line but a result starts with "#"."""

import statistics
from dataclasses import dataclass

from runner.cases import Case
from runner.flags import format_size

_CASE = "{:>11} {:>10} {:>8} {:>5} {:>4}"
_TIMING = " {:>10} {:>6} {:>6} {:>6}"
_NCCL_TYPES = {"float16": "half", "float32": "float", "float64": "double"}


@dataclass(frozen=True)
class Timing:
    time_us: float
    algbw_gb_s: float
    busbw_gb_s: float
    wrong: int | None  # None if unchecked


@dataclass(frozen=True)
class Line:
    case: Case
    calls: int
    timings: dict[bool, Timing]  # by whether the call is in place

    @property
    def wrong(self) -> int:
        return sum(timing.wrong or 0 for timing in self.timings.values())


def header(title: str) -> str:
    names = _CASE.format("size", "count", "type", "redop", "root")
    units = _CASE.format("(B)", "(elements)", "", "", "")
    lines = [
        "",
        f" {title}",
        f"{'':{len(names) + 4}}{'out-of-place':^32}{'in-place':^32}",
        names + 2 * _TIMING.format("time", "algbw", "busbw", "#wrong"),
        units + 2 * _TIMING.format("(us)", "(GB/s)", "(GB/s)", ""),
    ]
    return "\n".join(f"#{line}".rstrip() for line in lines)


def row(line: Line) -> str:
    case = line.case
    root = case.root if case.collective.rooted else -1
    text = " " + _CASE.format(case.size, case.count, *_type_and_operator(case), root)
    for timing in (line.timings.get(False), line.timings.get(True)):
        if timing is None:
            text += _TIMING.format(*["N/A"] * 4)
        else:
            figures = (timing.time_us, timing.algbw_gb_s, timing.busbw_gb_s)
            wrong = "N/A" if timing.wrong is None else timing.wrong
            text += _TIMING.format(*(f"{figure:.2f}" for figure in figures), wrong)
    return text


def footer(lines: list[Line], skipped: int) -> str:
    timings = [timing for line in lines for timing in line.timings.values()]
    notes = [f"# Skipped              : {skipped} that this backend lacks"] if skipped else []
    if timings:
        wrong = sum(line.wrong for line in lines)
        verdict = f"{wrong} {'FAILED' if wrong else 'OK'}"
        bandwidth = statistics.mean(timing.busbw_gb_s for timing in timings)
        notes.append(
            f"# Out of bounds values : {'unchecked' if timings[0].wrong is None else verdict}"
        )
        notes.append(f"# Avg bus bandwidth    : {bandwidth:.3f}")
    return "\n".join(notes)


def usual_times(lines: list[Line]) -> dict[Case, float]:
    """Each case's time as torch programs usually call it: the median, if it ran more than once."""
    times: dict[Case, list[float]] = {}
    for line in lines:
        timing = line.timings[line.case.collective.placements[0]]
        times.setdefault(line.case, []).append(timing.time_us)
    return {case: statistics.median(each) for case, each in times.items()}


def side_by_side(results: dict[str, list[Line]]) -> str:
    """Each backend's time for the cases that the first one ran, and its ratio to the first's."""
    first, *others = results
    times = {name: usual_times(lines) for name, lines in results.items()}
    if not times[first]:
        return "#"
    rows = [["size", "type", "redop", *results, *(f"{name} / {first}" for name in others)]]
    for case, ours in times[first].items():
        theirs = [times[name].get(case) for name in others]
        rows.append([format_size(case.size), *_type_and_operator(case), f"{ours:.2f}"])
        rows[-1] += [f"{time:.2f}" if time else "N/A" for time in theirs]
        rows[-1] += [f"{time / ours:.2f}x" if time else "N/A" for time in theirs]
    if len({case.root for case in times[first]}) > 1:
        for cells, root in zip(rows, ["root", *(case.root for case in times[first])], strict=True):
            cells.insert(3, str(root))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    placement = "in place" if results[first][0].case.collective.placements[0] else "out of place"
    lines = ["#", f"# Time in us, {placement}. A ratio above 1 means that {first} is faster."]
    lines += ["#  " + "  ".join(map(str.rjust, cells, widths)) for cells in rows]
    return "\n".join(lines)


def _type_and_operator(case: Case) -> tuple[str, str]:
    operator = case.operator if case.collective.reduces else "none"
    return _NCCL_TYPES.get(case.dtype, case.dtype), operator
