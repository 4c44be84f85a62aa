"""Formats a verdict to fit on one screen."""

from collections.abc import Callable, Iterable

from ..wording import name_ranks
from .findings import Evidence, Finding, Kind
from .verdict import Verdict

SCREEN_LINES = 50  # The limits below keep the output within this.
_WIDTH = 300  # Longer lines are cut.
_MESSAGE_LINES = 12
_STACK_LINES = 8
_CALLS = 3
_LIST_LINES = 4


def render(verdict: Verdict, evidence: Evidence) -> str:
    cause = verdict.cause
    if cause is not None:
        sections = [[_headline(cause), *_indent(_message(cause))], _where(cause), _calls(cause)]
        sections.append([line for line in (verdict.clue, verdict.doubt) if line])
    elif verdict.doubt:
        sections = [[f"The cause cannot be told: {verdict.doubt}."]]
    else:
        sections = [["No failure found."]]
    sections.append(_by_ranks("Also failed:", verdict.also, _first_line))
    if cause is not None:
        sections.append(_by_ranks("These only followed:", verdict.followed, lambda f: f.kind.value))
    else:
        sections.append(_errors_seen(verdict.followed))
    if evidence.warnings and (cause is None or cause.kind is Kind.CANCELLED):
        sections.append(["Last warnings:", *_indent(evidence.warnings[-_LIST_LINES:])])
    sections.append(_at_most(_LIST_LINES + 1, list(dict.fromkeys(evidence.notes))))
    return "\n\n".join("\n".join(map(printable, lines)) for lines in sections if lines)


def printable(line: str) -> str:
    """Replaces control characters, so that a log cannot send commands to the terminal."""
    line = line if len(line) <= _WIDTH else line[: _WIDTH - 3] + "..."
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in line)


def _headline(cause: Finding) -> str:
    blamed = name_ranks(cause.blames).capitalize()
    if cause.kind is Kind.CANCELLED:
        return "The job was stopped from outside:"
    if cause.kind is Kind.MISMATCH:
        return f"{blamed} made a call that does not match:" if cause.blames else "Calls differ:"
    if cause.kind is Kind.TIMEOUT:
        return f"{blamed} kept the others waiting:" if cause.blames else "A call timed out:"
    if cause.kind is Kind.BOOTSTRAP:
        because = f" because of {name_ranks(cause.blames)}" if cause.blames else ""
        return f"A group could not be made{because}:"
    if cause.kind is Kind.PEER and cause.blames:
        return f"{blamed} failed first, as the other ranks saw it:"
    if cause.rank is None:
        return "This failed first, on a rank that the input does not name:"
    place = ", ".join(filter(None, [cause.host, f"pid {cause.pid}" if cause.pid else None]))
    return f"Rank {cause.rank}{f' ({place})' if place else ''} failed first:"


def _message(finding: Finding) -> list[str]:
    died = "died of " if finding.kind in (Kind.CRASH, Kind.KILLED) else ""
    return _at_most(_MESSAGE_LINES, (died + finding.message).split("\n"))


def _where(cause: Finding) -> list[str]:
    lines = [line for line in cause.stack if line.strip(" ~^")][-_STACK_LINES:]
    while lines and not lines[0].lstrip().startswith("File "):
        del lines[0]
    return [f"Stack{_of_reporter(cause)}, innermost last:", *lines] if lines else []


def _calls(cause: Finding) -> list[str]:
    title = f"Last calls{_of_reporter(cause)}:"
    return [title, *_indent(cause.calls[-_CALLS:])] if cause.calls else []


def _of_reporter(cause: Finding) -> str:
    """The rank that reports a mismatch or a timeout need not be the one at fault."""
    return f" of rank {cause.rank}" if cause.blames and cause.rank is not None else ""


def _errors_seen(findings: list[Finding]) -> list[str]:
    """With no cause to show, quotes one error of each kind."""
    examples = {finding.kind: finding for finding in reversed(findings)}

    def quote(finding: Finding) -> str:
        example = examples[finding.kind]
        return example.kind.value if example.kind is Kind.STOPPED else _first_line(example)

    return _by_ranks("Errors seen, one of each kind:", findings, quote)


def _by_ranks(title: str, findings: list[Finding], describe: Callable[[Finding], str]) -> list[str]:
    groups: dict[str, list[int]] = {}
    for finding in findings:
        ranks = groups.setdefault(describe(finding), [])
        ranks += [] if finding.rank is None else [finding.rank]
    lines = [f"{name_ranks(r) if r else 'rank unknown'}: {text}" for text, r in groups.items()]
    return [title, *_indent(_at_most(_LIST_LINES, lines))] if lines else []


def _first_line(finding: Finding) -> str:
    return _message(finding)[0]


def _at_most(count: int, lines: list[str]) -> list[str]:
    if len(lines) <= count:
        return lines
    return [*lines[: count - 1], f"... and {len(lines) - count + 1} more lines"]


def _indent(lines: Iterable[str]) -> list[str]:
    return [f"  {line}" for line in lines]
