"""Measures the chosen parts in interleaved rounds, and reports."""

import functools
from importlib.util import find_spec
from pathlib import Path

import torch

from comparison import parts as catalogue
from comparison import report
from comparison.model import Column, Part
from runner import backends, mpirun, progress, ranks, record

PLOTTED = ("allreduce", "collectives", "gpu")


def choose(
    names: list[str], libraries: list[str], sizes: catalogue.Sizes
) -> tuple[dict[str, Part], dict[str, str]]:
    """The parts, cut down to what can run here, and the reason for each thing left out."""
    skipped: dict[str, str] = {}

    @functools.cache
    def wanted(backend: str) -> bool:
        library = backend.partition(":")[0]
        if library not in libraries:
            return False
        if reason := backends.why_missing(library):
            skipped[library] = reason
        return reason is None

    parts = {}
    for name in names:
        if name == "gpu" and torch.cuda.device_count() < 2:
            skipped[name] = "it needs two GPUs"
            continue
        part = getattr(catalogue, name)(sizes)
        part.keep(wanted)
        if part.columns:
            parts[name] = part
    return parts, skipped


def compare(parts: dict[str, Part], skipped: dict[str, str], rounds: int, output: Path) -> bool:
    """Returns whether every job ran and gave right results."""
    sections: list[str] = []

    def publish(text: str) -> None:
        sections.append(text)
        progress.say(text)

    publish(
        f"# ucc_safe beside its peers\n\n{record.describe_machine()}.\n"
        "A time is that of the median call on the slowest rank. Times and ratios are medians over "
        f"interleaved rounds ({rounds} here).\n"
    )
    if skipped:
        publish("".join(f"- Skipped {name}: {reason}.\n" for name, reason in skipped.items()))
    for name, part in parts.items():
        _measure(name, part, rounds)
        publish(report.markdown(part))
    publish(report.summary(parts))

    (output / "compare.md").write_text("\n".join(sections).rstrip() + "\n", encoding="utf-8")
    results = {name: report.as_json(part) for name, part in parts.items()}
    record.write(output / "compare.json", "compare", rounds=rounds, skipped=skipped, parts=results)
    _draw(parts, output)
    progress.complain(f"The results are in {output}")
    return not any(column.failure for part in parts.values() for column in part.columns.values())


def _measure(name: str, part: Part, rounds: int) -> None:
    columns = list(part.columns.items())
    for index in range(rounds):
        # Each round starts with another column, so that none always follows the same one.
        first = index % len(columns)
        for title, column in columns[first:] + columns[:first]:
            progress.show(f"{name}: {title}, round {index + 1} of {rounds}")
            if column.failure is None:
                _measure_once(column)


def _measure_once(column: Column) -> None:
    start = mpirun.start if column.backend == "mpi" else ranks.start
    try:
        for job in column.jobs:
            column.route, times = start(job)
            for row, time in times.items():
                column.rounds.setdefault(row, []).append(time)
    except ranks.RunError as error:
        column.failure = " ".join(str(error).split())
        column.rounds.clear()


def _draw(parts: dict[str, Part], output: Path) -> None:
    names = [name for name in PLOTTED if name in parts and parts[name].rows]
    if names and find_spec("matplotlib") is None:
        progress.complain("No plots: matplotlib, of the `plot` extra, is not installed")
        return
    for name in names:
        from comparison import plot

        plot.draw(parts[name], record.describe_machine(), output / f"{name}.png")
