"""Reads the JSON reports that ranks leave in UCC_SAFE_REPORT_DIR."""

import json
from dataclasses import dataclass
from typing import Any, TypeVar

from ..wording import name_ranks
from .blocks import Traceback
from .findings import OUR_ERRORS, Evidence, Finding, Kind, blamed_ranks, classify, crashed_stack
from .limits import MAX_BLOCK_LINES, MAX_LINE, MAX_RANKS, MAX_REPORT_BYTES, InputError
from .lines import without_colour

VERSION = 1
_T = TypeVar("_T")


class DamagedReport(Exception):
    """The report is skipped, and the others are still used."""


@dataclass(frozen=True)
class Report:
    job: str
    world_size: int
    time: float
    finding: Finding


def parse_report(data: bytes) -> Report:
    if len(data) > MAX_REPORT_BYTES:
        raise DamagedReport(f"larger than {MAX_REPORT_BYTES >> 20} MiB")
    try:
        # Messages may hold invalid UTF-8 and control characters.
        report = json.loads(data.decode(json.detect_encoding(data), "replace"), strict=False)
    except (ValueError, RecursionError) as error:
        raise DamagedReport("cut off, or not JSON") from error
    version = _field(report, "version", int)
    if version > VERSION:
        raise InputError(
            f"a report of version {version}, but this ucc-safe reads version {VERSION}: upgrade it"
        )
    world_size = _field(report, "world_size", int)
    if world_size > MAX_RANKS:
        raise InputError(f"a job of {world_size:,} ranks is past the limit of {MAX_RANKS:,}")
    finding = _failure(_field(report, "failure", dict))
    finding.rank = _field(report, "rank", int)
    finding.host, finding.pid = _field(report, "host", str), _field(report, "pid", int)
    finding.calls = [_call(call) for call in _field(report, "calls", list)[-MAX_BLOCK_LINES:]]
    if not all(type(r) is int and 0 <= r < world_size for r in (finding.rank, *finding.blames)):
        raise DamagedReport(f"it names a rank outside its world of {world_size}")
    time = report.get("time")
    if type(time) not in (int, float) or not 0 <= time < 2**63:
        raise DamagedReport('"time" is missing or wrong')
    return Report(_field(report, "job", str), world_size, time, finding)


def latest_job(reports: list[Report], damaged: set[tuple[str, int]]) -> Evidence:
    """Keeps the job that failed last. `damaged` has the job and rank of each unreadable report."""
    latest = max(reports, key=lambda report: report.time)
    chosen = sorted((r for r in reports if r.job == latest.job), key=lambda report: report.time)
    evidence = Evidence([report.finding for report in chosen])
    if (jobs := len({report.job for report in reports})) > 1:
        evidence.notes.append(f"The reports are of {jobs} jobs. This is the latest, {latest.job}.")
    reported = {report.finding.rank for report in chosen}
    reported |= {rank for job, rank in damaged if job == latest.job}
    if missing := [rank for rank in range(latest.world_size) if rank not in reported]:
        evidence.notes.append(
            f"No report from {name_ranks(missing)}. A killed, stuck or healthy rank leaves none."
        )
    return evidence


def _failure(failure: dict[str, Any]) -> Finding:
    name = _field(failure, "kind", str)
    traceback = without_colour(_field(failure, "traceback", str)).splitlines()
    lines = without_colour(_field(failure, "message", str)).splitlines()[:MAX_BLOCK_LINES]
    message = "\n".join(line[:MAX_LINE] for line in lines)
    if name == "signal":
        return Finding(Kind.CRASH, message, stack=crashed_stack(traceback))
    if name == "exception":
        kind = classify(message, Kind.EXCEPTION)
        blames = blamed_ranks(kind, message)
    elif name == "Error" or name in OUR_ERRORS:
        message = f"ucc_safe.{name}: {message}"
        kind, blames = classify(message, Kind.EXCEPTION), tuple(_field(failure, "ranks", list))
    else:
        raise DamagedReport(f"a failure of the unknown kind {name[:40]!r}")
    stack, earlier = _end_of_chain(traceback)
    return Finding(kind, message, blames=blames, stack=stack, while_handling=earlier)


def _end_of_chain(traceback: list[str]) -> tuple[list[str], str]:
    """Returns the frames of the last exception in a chain, and the exception before it."""
    chain: list[Traceback] = []
    for line in traceback:
        if line.startswith("Traceback"):
            chain.append(Traceback(line, uncaught=True))
        elif chain and not chain[-1].done:
            chain[-1].take(line[:MAX_LINE])
    earlier = chain[-2].finding().message.partition("\n")[0] if len(chain) > 1 else ""
    return chain[-1].finding().stack if chain else [], earlier


def _call(call: object) -> str:
    state = "" if _field(call, "finished", bool) else ", unfinished"
    number, group = _field(call, "number", int), _field(call, "group", str)
    return f'call {number} of group "{group}": {_field(call, "call", str)}{state}'


def _field(record: object, name: str, expected: type[_T]) -> _T:
    value = record.get(name) if isinstance(record, dict) else None
    if isinstance(value, expected) and type(value) is expected:  # A bool is no int here.
        return value
    raise DamagedReport(f'"{name}" is missing or wrong')
