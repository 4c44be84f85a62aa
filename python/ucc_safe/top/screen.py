"""Draws the state of a job on one screen, with ranks that are alike in one row."""

import itertools
import re
import statistics
from collections import Counter
from typing import Any

from ..explain.patterns import LIBRARY_FRAME
from ..wording import name_ranks, printable
from .client import View

_Rank = dict[str, Any]

_FRAME = re.compile(r'File "(?:.*/)?(.*)", line (\d+) in (.*)')
_CALL_NUMBER = re.compile(r"\b(call|message) \d+|, unfinished")
_FRAMES_SHOWN = 3
_RANKS_WIDTH = 20
_ROW = f"{{:<{_RANKS_WIDTH}}} {{:<13}} {{:>7}} {{:>7}}  {{}}"


def draw(view: View, columns: int, rows: int) -> str:
    lines = [*_summary(view), "", _ROW.format("RANKS", "STATE", "CALLS/S", "MB/S", "CALL")]
    sets = _sets_alike(view)
    blocks = [_block(ranks) for ranks in sets]
    room = rows - 1 - len(lines)  # The cursor takes a row.
    if sum(map(len, blocks)) > room:  # Only the first keeps its whole stack.
        blocks[1:] = [block[:2] for block in blocks[1:]]
    for shown, block in enumerate(blocks):
        if len(block) + (shown + 1 < len(blocks)) > room:
            left = sum(map(len, sets[shown:]))
            lines.append(f"and {left} more in {len(sets) - shown} other places; see --json")
            break
        lines += block
        room -= len(block)
    return "\n".join(printable(line, max(columns, 20)).rstrip() for line in lines)


def _summary(view: View) -> list[str]:
    ranks = view["ranks"]
    hosts = len({rank["host"] for rank in ranks})
    states = Counter(rank["state"] for rank in ranks)
    counts = ", ".join(f"{count} {state}" for state, count in states.most_common())
    lines = [f"Job {view['job']}: {len(ranks)} ranks on {hosts} host{'s' * (hosts > 1)}; {counts}"]
    for title, numbers in [
        ("Waiting for", view["waiting_for"]),
        *(("Waiting for each other", cycle) for cycle in view["cycles"][:2]),
        ("Slow", view["slow"]),
    ]:
        if numbers:
            first = ranks[numbers[0]]
            where = f" ({first['host']}, pid {first['pid']})" if len(numbers) == 1 else ""
            lines.append(f"{title}: {name_ranks(numbers, 8)}{where}")
    return lines


def _sets_alike(view: View) -> list[list[_Rank]]:
    """Those that need attention come first, and then the largest."""
    suspects = [view["waiting_for"], [rank for cycle in view["cycles"] for rank in cycle]]
    sets: dict[tuple[Any, ...], list[_Rank]] = {}
    for rank in view["ranks"]:
        is_ordinary = (
            *(rank["rank"] not in numbers for numbers in suspects),
            rank["state"] in ("running", "waiting"),
            rank["rank"] not in view["slow"],
        )
        call = _CALL_NUMBER.sub("", rank["call"]).partition(" of ")[0]
        key = (is_ordinary, rank["state"], call, *_frames(rank)[:1])
        sets.setdefault(key, []).append(rank)
    return [sets[key] for key in sorted(sets, key=lambda key: (key[0], -len(sets[key])))]


def _block(ranks: list[_Rank]) -> list[str]:
    first = ranks[0]
    state = first["state"]
    if state == "waiting":
        state += f" {max(rank['waited_seconds'] for rank in ranks):.0f} s"
    calls = statistics.median(rank["calls_per_second"] for rank in ranks)
    megabytes = statistics.median(rank["bytes_per_second"] for rank in ranks) / 1e6
    rates = (f"{rate:.{1 if rate < 1000 else 0}f}" for rate in (calls, megabytes))
    call = f"after {first['call']}" if first["call"] and state == "running" else first["call"]
    row = _ROW.format(_ranges([rank["rank"] for rank in ranks]), state, *rates, call)
    return [row, *(f"    {frame}" for frame in _frames(first)[:_FRAMES_SHOWN])]


def _frames(rank: _Rank) -> list[str]:
    """The main thread's frames in the user's own files, or else all of them. Innermost first."""
    lines = [line for line in rank["stack"].splitlines() if _FRAME.match(line)]
    own = [line for line in lines if not LIBRARY_FRAME.match(line)]
    return [_FRAME.sub(r"\1:\2 in \3", line) for line in own or lines]


def _ranges(numbers: list[int]) -> str:
    """Returns "0-5,7", or "0,2,4,... (512)" if that is too long."""
    runs = itertools.groupby(enumerate(numbers), key=lambda entry: entry[1] - entry[0])
    spans = [[number for _, number in run] for _, run in runs]
    text = ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)
    if len(text) <= _RANKS_WIDTH:
        return text
    count = f",... ({len(numbers)})"
    return text[: _RANKS_WIDTH - len(count) + 1].rpartition(",")[0] + count
