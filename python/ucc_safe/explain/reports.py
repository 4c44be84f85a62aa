"""Reads the JSON reports that ranks leave in UCC_SAFE_REPORT_DIR."""

from datetime import datetime, timezone
from typing import Any, NamedTuple, TypeVar

from ..wording import name_ranks
from .findings import OUR_ERRORS, Evidence, Finding, Kind, Process
from .limits import InputError, check_process_count
from .lines import COLOUR
from .logs import LogReader
from .patterns import classify
from .rank_map import RankMap
from .tracebacks import MAX_LINES

VERSION = 1
_T = TypeVar("_T")


class DamagedFile(Exception):
    """The file is skipped, and the others are still used."""


class Report(NamedTuple):
    time: float
    job: str
    world_size: int
    finding: Finding


def parse_report(report: Any) -> Report:
    if (version := required(report, "version", int)) > VERSION:
        raise InputError(
            f"a report of version {version}, but this ucc-safe reads version {VERSION}: upgrade it"
        )
    check_process_count(world_size := required(report, "world_size", int))
    rank, host = required(report, "rank", int), required(report, "host", str)
    finding = _failure(required(report, "failure", dict), rank)
    finding.process = Process(rank, host, required(report, "pid", int))
    finding.calls = [_call(call) for call in required(report, "calls", list)[-MAX_LINES:]]
    if not all(type(r) is int and 0 <= r < world_size for r in (rank, *finding.blames)):
        raise DamagedFile(f"it names a rank outside its world of {world_size}")
    if type(time := report.get("time")) not in (int, float) or not 0 <= time < 2**37:
        raise DamagedFile('"time" is missing or wrong')
    return Report(time, required(report, "job", str), world_size, finding)


def add_latest_job(reports: list[Report], damaged: set[tuple[str, int]], to: Evidence) -> None:
    """Keeps the job that failed last. `damaged` has the job and rank of each unreadable report."""
    reports = sorted(reports, key=lambda report: report.time)
    time, job, world_size, _ = reports[-1]
    findings = [report.finding for report in reports if report.job == job]
    to.findings[:0], to.empty = findings, False
    to.job, to.date = job, datetime.fromtimestamp(int(time), timezone.utc).isoformat()
    to.processes |= {f.rank: f.process for f in findings if f.rank is not None}
    jobs = len({report.job for report in reports})
    latest = f" It is the latest of {jobs} jobs here." if jobs > 1 else ""
    to.notes.insert(0, f"The reports are of job {job}, which failed at {to.date}.{latest}")
    reported = {f.rank for f in findings} | {rank for name, rank in damaged if name == job}
    if missing := [rank for rank in range(world_size) if rank not in reported]:
        why = "A killed, stuck or healthy rank leaves none."
        to.notes.insert(1, f"No report from {name_ranks(missing)}. {why}")


def _failure(failure: dict[str, Any], rank: int) -> Finding:
    name, message = required(failure, "kind", str), required(failure, "message", str)
    lines = COLOUR.sub("", message).strip("\n").splitlines()
    message = "\n".join(line[:2000] for line in lines[:MAX_LINES])
    finding = Finding(Kind.CRASH, f"died of {message}")
    if name != "signal":
        message = f"ucc_safe.{name}: {message}" if name.endswith("Error") else message
        finding = classify(Finding(Kind.EXCEPTION, message))
        if name != "exception" and finding.kind in OUR_ERRORS:
            finding.blames = tuple(required(failure, "ranks", list))
    traceback = Evidence()
    title = "Fatal Python error: Aborted\n" if name == "signal" else ""
    LogReader(traceback, RankMap(traceback)).read([title + required(failure, "traceback", str)])
    stacks = [found for found in traceback.findings if found.stack]
    quoted = {found.rank: found for found in stacks if found.rank in finding.blames}
    if quoted and finding.kind is Kind.BLAMED:  # A checkpoint's error quotes those that failed.
        lines = [finding.message.partition("\n")[0], *(f.message for f in quoted.values())]
        finding.message = "\n  ".join(lines)
        return quoted.get(rank, finding)
    if stacks:
        finding.stack, finding.while_handling = stacks[-1].stack, stacks[-1].while_handling
    return finding


def _call(call: object) -> str:
    state = "" if required(call, "finished", bool) else ", unfinished"
    number, group = required(call, "number", int), required(call, "group", str)
    return f'call {number} of group "{group}": {required(call, "call", str)}{state}'


def required(record: object, name: str, expected: type[_T]) -> _T:
    value = record.get(name) if isinstance(record, dict) else None
    if isinstance(value, expected) and type(value) is expected:  # A bool is no int here.
        return value
    raise DamagedFile(f'"{name}" is missing or wrong')
