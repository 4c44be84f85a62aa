"""A part as Markdown and as JSON."""

from collections.abc import Iterable

from comparison.model import Comparison, Part, Row, Verdict
from runner.flags import format_size


def markdown(part: Part) -> str:
    lines = [f"## {part.title}", ""]
    if part.rows:
        lines += [*_table(part), ""]
    notes = {column.backend: column.route for column in part.columns.values() if column.route}
    lines += [f"- {backend}: {route}" for backend, route in notes.items()]
    lines += [f"- **{name} failed**: {c.failure}" for name, c in part.columns.items() if c.failure]
    return "\n".join(lines) + "\n"


def summary(parts: dict[str, Part]) -> str:
    judged = [
        (name, comparison, row, verdict)
        for name, part in parts.items()
        for comparison in part.comparisons
        for row, verdict in part.judge(comparison).items()
        if verdict.target is not None
    ]
    missed = [
        f"- {name}, {comparison.title}, {row.call} {_size(row)}".rstrip()
        + f": {_verdict(comparison, verdict)}"
        for name, comparison, row, verdict in judged
        if not verdict.holds
    ]
    held = f"{len(judged) - len(missed)} of the {len(judged)} targets measured hold."
    return "\n".join(["## Targets", "", held if judged else "None was measured.", "", *missed])


def as_json(part: Part) -> dict[str, object]:
    return {
        "title": part.title,
        "columns": {
            name: {
                "backend": column.backend,
                "route": column.route,
                "failure": column.failure,
                "results": [
                    {**row._asdict(), "time_us": column.time(row), "rounds_us": rounds}
                    for row, rounds in column.rounds.items()
                ],
            }
            for name, column in part.columns.items()
        },
        "comparisons": [
            {"left": c.left, "right": c.right, "kind": c.kind, **row._asdict(), **verdict._asdict()}
            for c in part.comparisons
            for row, verdict in part.judge(c).items()
        ],
    }


def _table(part: Part) -> list[str]:
    rows = part.rows
    calls = list(dict.fromkeys((row.call, row.size) for row in rows))
    rows.sort(key=lambda row: calls.index((row.call, row.size)))

    columns: dict[str, list[str]] = {}
    if len({row.call for row in rows}) > 1:
        columns["call"] = [row.call for row in rows]
    if any(row.size for row in rows):
        columns["size"] = [_size(row) for row in rows]
    if len({row.ranks for row in rows}) > 1:
        columns["ranks"] = [str(row.ranks) for row in rows]
    for name, column in part.columns.items():
        columns[f"{name} (µs)"] = [_figure(column.time(row)) for row in rows]
    for comparison in part.comparisons:
        verdicts = part.judge(comparison)
        columns[comparison.title] = [_verdict(comparison, verdicts.get(row)) for row in rows]

    columns = {title: cells for title, cells in columns.items() if any(cells)}
    widths = [max(map(len, [title, *cells])) for title, cells in columns.items()]

    def line(cells: Iterable[str]) -> str:
        return f"| {' | '.join(map(str.rjust, cells, widths))} |"

    rule = ["-" * (width - 1) + ":" for width in widths]
    return [line(columns), line(rule), *map(line, zip(*columns.values(), strict=True))]


def _size(row: Row) -> str:
    return format_size(row.size) if row.size else ""


def _figure(value: float | None) -> str:
    if value is None:
        return ""
    if abs(value) < 0.1:
        return f"{value:.2g}"
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _verdict(comparison: Comparison, verdict: Verdict | None) -> str:
    if verdict is None:
        return ""
    if verdict.target is None:
        return _figure(verdict.value)
    bound = f"{'≥' if comparison.kind == 'speedup' else '≤'} {verdict.target:g}"
    return f"{_figure(verdict.value)} ({bound} {'holds' if verdict.holds else '**missed**'})"
