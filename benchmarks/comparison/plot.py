"""Latency and bandwidth against size."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullLocator

from comparison.model import Part
from runner.cases import Case
from runner.flags import KIB, MIB, format_size

# Label, colour (Okabe and Ito's, safe for colour blindness), marker and line.
STYLES = {
    "ucc_safe": ("ucc_safe", "#0072B2", "o", "-"),
    "ucc_safe:ucc": ("ucc_safe, UCC engine only", "#56B4E9", "v", "-"),
    "ucc_safe:nccl": ("ucc_safe, NCCL engine only", "#56B4E9", "v", "-"),
    "gloo": ("Gloo", "#D55E00", "s", "-"),
    "nccl": ("NCCL", "#009E73", "s", "-"),
    "raw_nccl": ("NCCL through CuPy", "#777777", "", "--"),
    "mpi": ("Open MPI (mpi4py)", "#009E73", "^", "-"),
    "ucxx": ("ucxx", "#CC79A7", "D", "-"),
    "add": ("local x += y (no communication)", "#777777", "", "--"),
}
TICKS = (8, 128, 4 * KIB, 64 * KIB, MIB, 16 * MIB, 128 * MIB)


def draw(part: Part, subtitle: str, path: Path) -> None:
    """One pair of panels for each call in `part` that has a size."""
    calls = list(dict.fromkeys(row.call for row in part.rows if row.size))
    pairs_across = min(2, len(calls))
    down = math.ceil(len(calls) / pairs_across)
    size = (10, 4.8) if len(calls) == 1 else (17, 1.2 + 3 * down)
    figure = Figure(figsize=size, layout="constrained")
    for index, call in enumerate(calls):
        latency = figure.add_subplot(down, 2 * pairs_across, 2 * index + 1)
        bandwidth = figure.add_subplot(down, 2 * pairs_across, 2 * index + 2)
        _draw_call(part, call, latency, bandwidth)
        prefix = f"{call}: " if len(calls) > 1 else ""
        latency.set_title(f"{prefix}time (lower is better)", fontsize=11)
        bandwidth.set_title(f"{prefix}bandwidth (higher is better)", fontsize=11)
    lines = {str(line.get_label()): line for axes in figure.axes for line in axes.lines}
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(f"{part.title}\n{subtitle}", fontsize=11)
    figure.savefig(path, dpi=130)


def _draw_call(part: Part, call: str, latency: Axes, bandwidth: Axes) -> None:
    for column in part.columns.values():
        points = [
            (row.size, time, Case.of_size(call, row.ranks, row.size).bus_bandwidth(time))
            for row in column.rounds
            if row.call == call and row.size and (time := column.time(row))
        ]
        if not points:
            continue
        sizes, times, speeds = zip(*sorted(points), strict=True)
        label, color, marker, linestyle = STYLES[column.backend]
        is_ours = column.backend == "ucc_safe"
        for axes, values in ((latency, times), (bandwidth, speeds)):
            axes.plot(
                sizes,
                values,
                label=label,
                color=color,
                marker=marker,
                markersize=4.5,
                linestyle=linestyle,
                linewidth=2.4 if is_ours else 1.3,
                zorder=3 if is_ours else 2,
            )
    latency.set_yscale("log")
    latency.yaxis.set_major_formatter(FuncFormatter(lambda time, _: _format_time(time)))
    latency.yaxis.set_minor_locator(NullLocator())
    bandwidth.set_ylabel("bus bandwidth (GB/s)")
    bandwidth.set_ylim(bottom=0)
    measured = sorted({row.size for row in part.rows if row.call == call and row.size})
    ticks = [size for size in TICKS if measured[0] <= size <= measured[-1]] or measured
    for axes in (latency, bandwidth):
        axes.set_xscale("log", base=2)
        axes.set_xticks(ticks, [format_size(size).replace(" ", "\n") for size in ticks], fontsize=9)
        axes.xaxis.set_minor_locator(NullLocator())
        axes.grid(color="#E4E4E4")
        axes.spines[["top", "right"]].set_visible(False)


def _format_time(microseconds: float) -> str:
    return f"{microseconds / 1e3:g} ms" if microseconds >= 1e3 else f"{microseconds:g} µs"
