"""Formats a verdict as at most 50 lines of text, and as JSON."""

import json
from collections.abc import Callable
from typing import NamedTuple

from ..wording import name_ranks, printable
from .findings import Evidence, Finding, Kind, Process
from .patterns import LIBRARY_FRAME
from .verdict import Verdict

JSON_VERSION = 1
_HEADLINES = {
    Kind.HOST_DOWN: "Host {host} went down:",
    Kind.LOST_CONNECTION: "Host {host} was lost by its peers:",
    Kind.MISMATCH: "{who} made a call that does not match:",
    Kind.BOOTSTRAP: "{who} kept a group from being made:",
    **dict.fromkeys((Kind.TIMEOUT, Kind.STALL, Kind.WAITED), "{who} kept the others waiting:"),
    **dict.fromkeys((Kind.PEER, Kind.BLAMED), "{who} failed first, as the other ranks saw it:"),
    **dict.fromkeys((Kind.CANCELLED, Kind.EXPIRED), "The job was stopped from outside:"),
}


class Explanation(NamedTuple):
    text: str
    json: str
    cause_found: bool


def render(verdict: Verdict, evidence: Evidence) -> Explanation:
    cause, doubt = verdict.cause, verdict.doubt
    handled = [f.message for f in evidence.findings if f.kind is Kind.HANDLED]
    notes = [*dict.fromkeys(evidence.notes), *(f"The job went on after {m}" for m in handled[-1:])]
    message = [*cause.message.split("\n"), *verdict.clues] if cause else []
    own, stack = _frames(cause.stack if cause else [])
    if cause:
        of = f" of rank {cause.rank}" if cause.blames and cause.rank is not None else ""
        at = [] if of or message[0].endswith(")") else [f"at {frame}" for frame in own]
        sections = [
            _section(_headline(cause, verdict.at_fault), [*_at_most(11, message), *at], 12),
            _section(f"Stack{of}, innermost last:", stack, 8),
            _section(f"Last calls{of}:", cause.calls[-3:], 3),
            [doubt] if doubt else [],
            _by_ranks("Also failed:", verdict.also, lambda f: f.message.partition("\n")[0]),
            _by_ranks("These only followed:", verdict.followed, lambda f: f.kind.value),
        ]
    else:
        first = {f.kind: f.message.partition("\n")[0] for f in reversed(verdict.followed)}
        sections = [
            [f"The cause cannot be told: {doubt}." if doubt else "No failure found."],
            _by_ranks("Errors seen, one of each kind:", verdict.followed, lambda f: first[f.kind]),
        ]
    record = {
        "version": JSON_VERSION,
        "outcome": "cause" if cause else "unknown" if doubt else "no_failure",
        "kind": cause and cause.kind.name.lower(),
        "ranks": [process.rank for process in verdict.at_fault if process.rank is not None],
        "hosts": sorted({printable(process.host) for process in verdict.at_fault if process.host}),
        "cause": "\n".join(map(printable, message)) or None,
        "doubt": doubt or None,
        "job": evidence.job and printable(evidence.job),
        "date": evidence.date,
    }
    sections.append(_at_most(5, notes))
    text = "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)
    return Explanation(text, json.dumps(record), cause is not None)


def _headline(cause: Finding, at_fault: list[Process]) -> str:
    _, host, pid, _, local_rank = at_fault[0] if len(at_fault) == 1 else Process()
    who = "An unnamed rank" if local_rank is None else f"Local rank {local_rank}"
    if ranks := [process.rank for process in at_fault if process.rank is not None]:
        who = name_ranks(ranks).capitalize()
    if where := ", ".join(filter(None, [host and host[:80], f"pid {pid}" if pid else ""])):
        who += f" ({where})"
    otherwise = "{who} failed in the same way:" if len(ranks) > 1 else "{who} failed first:"
    return _HEADLINES.get(cause.kind, otherwise).format(who=who, host=host)


def _frames(stack: list[str]) -> tuple[list[str], list[str]]:
    """Returns the user's innermost frame if any, and the lines of the frames worth showing."""
    own = [i for i, frame in enumerate(stack) if not LIBRARY_FRAME.match(frame)]
    own = own or [i for i, frame in enumerate(stack) if "/torch/" not in frame]  # If installed.
    shown = sorted({*own[-3:], *range(len(stack))[-1 if own else -4 :]})
    lines = [line for i in shown for line in stack[i].split("\n")]
    return [stack[i].partition("\n")[0] for i in own[-1:]], lines


def _by_ranks(title: str, findings: list[Finding], describe: Callable[[Finding], str]) -> list[str]:
    groups: dict[str, list[int]] = {}
    for finding in findings:
        ranks = groups.setdefault(describe(finding), [])
        ranks += [] if finding.rank is None else [finding.rank]
    lines = [f"{name_ranks(r) if r else 'rank unknown'}: {text}" for text, r in groups.items()]
    return _section(title, lines, 4)


def _section(title: str, lines: list[str], most: int) -> list[str]:
    return [title, *(f"  {line}" for line in _at_most(most, lines))] if lines else []


def _at_most(count: int, lines: list[str]) -> list[str]:
    more = f"... and {len(lines) - count + 1} more lines"
    return lines if len(lines) <= count else [*lines[: count - 1], more]
