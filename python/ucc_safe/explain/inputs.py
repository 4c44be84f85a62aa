"""Expands the user's paths into logs, reports and dumps, and reads them."""

import gzip
import io
import itertools
import json
import os
import re
import sys
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from .findings import Evidence
from .flight_recorder import add_dump, load_plain_pickle
from .limits import MAX_DUMP_BYTES, MAX_FILES, MAX_REPORT_BYTES, InputError, check_log_size
from .logs import LogReader
from .rank_map import RankMap
from .reports import DamagedFile, Report, add_latest_job, parse_report

CHUNK_SIZE = 1 << 18
_STDIN = Path("-")
_REPORT_NAME = re.compile(r"rank-(\d{1,9})-(\w+).*\.json(\.gz)?")
_DUMP_NAME = re.compile(r".*?(?<!\d)(\d{1,9})(\.json|\.pkl|\.pickle)?(\.gz)?")
_LOG_NAME = re.compile(r"(std(out|err)|.*\.(log|out|err|txt|jsonl|[oe]\d+))(\.\d+)?(\.gz)?", re.I)
_SLURM_LOG_NAME = re.compile(r"slurm-(\d+)\.(out|err)")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_RECORD = re.compile(r'\s*\{.*"(failure"\s*:\s*\{|pg_config"\s*:|profiling_name"\s*:)', re.DOTALL)
_ARCHIVE = re.compile(rb"PK\x03\x04|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd")


def gather(paths: Iterable[Path]) -> Evidence:
    evidence = Evidence()
    files = list(dict.fromkeys(file for path in paths for file in _expand(path, evidence.notes)))
    if len(files) > MAX_FILES:
        raise InputError(f"{len(files):,} files are past the limit of {MAX_FILES:,}")
    rank_map, reports, skipped = RankMap(evidence), [], {}
    for file in files:
        try:
            reports += _read(file, evidence, rank_map)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        except (DamagedFile, OSError, EOFError, zlib.error) as error:
            skipped[file] = f"{file}: {getattr(error, 'strerror', None) or error}"
    if len(skipped) == len(files):
        raise InputError(next(iter(skipped.values()), "no input"))
    if len(files) > len(skipped) + max(len(reports), 1):
        evidence.notes.append("These files are taken to be of one job.")
    rank_map.finish()
    if reports:
        names = filter(None, (_REPORT_NAME.fullmatch(file.name) for file in skipped))
        add_latest_job(reports, {(name[2], int(name[1])) for name in names}, evidence)
    evidence.notes += [f"Skipped {reason}." for reason in skipped.values()]
    return evidence


def _read(path: Path, evidence: Evidence, rank_map: RankMap) -> list[Report]:
    """Adds a log or a dump to the evidence. A report is returned: it may be of an earlier job."""
    with open(sys.stdin.fileno() if path == _STDIN else path, "rb", closefd=path != _STDIN) as file:
        check_log_size(os.fstat(file.fileno()).st_size)
        if _ARCHIVE.match(file.peek(8)):
            raise OSError("an archive that is not gzip; unpack it first")
        data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(b"\x1f\x8b") else file
        if _PICKLE.match(data.peek(2)):
            return _read_record(data.read(MAX_DUMP_BYTES + 1), path, evidence)
        chunks = _chunks(data, f"{path} is cut off or damaged. Only its start was read.", evidence)
        start = next(chunks, "")
        if _REPORT_NAME.fullmatch(path.name) or _RECORD.match(start):
            rest = itertools.islice(chunks, MAX_DUMP_BYTES // CHUNK_SIZE)
            return _read_record(start + "".join(rest), path, evidence)
        LogReader(evidence, rank_map).read(itertools.chain([start], chunks))
    return []


def _chunks(
    data: io.BufferedReader | gzip.GzipFile, note: str, evidence: Evidence
) -> Iterator[str]:
    """Yields blocks of whole lines. Logs that several hosts wrote to have runs of NULs."""
    lines, size = [], 0
    try:
        with io.TextIOWrapper(data, "utf-8-sig", "ignore") as text:
            while line := text.readline(CHUNK_SIZE):
                lines.append(line)
                if (size := size + len(line)) >= CHUNK_SIZE:
                    yield "".join(lines).replace("\0", "")
                    lines, size = [], 0
    except (EOFError, zlib.error, gzip.BadGzipFile):
        evidence.notes.append(note)
    yield "".join(lines).replace("\0", "")


def _read_record(data: bytes | str, path: Path, evidence: Evidence) -> list[Report]:
    if len(data) > MAX_DUMP_BYTES:
        raise DamagedFile("larger than 64 MiB")
    try:
        # Messages may hold control characters.
        record = (
            json.loads(data, strict=False) if isinstance(data, str) else load_plain_pickle(data)
        )
        if "pg_config" in record:
            if not (name := _DUMP_NAME.fullmatch(path.name)):
                raise DamagedFile("a Flight Recorder dump whose name does not end in its rank")
            add_dump(record, int(name[1]), evidence)
            return []
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise DamagedFile("cut off, or neither a report nor a dump") from error
    if len(data) > MAX_REPORT_BYTES:
        raise DamagedFile("larger than 4 MiB")
    return [parse_report(record)]


def _expand(path: Path, notes: list[str]) -> list[Path]:
    if path != _STDIN and not os.path.exists(path):
        raise InputError(f"{path}: no such file or folder")
    if not os.path.isdir(path):
        return [path]
    # torchrun's --log-dir and mpirun's --output put logs in subfolders.
    files, seen = [], 0
    for parent, folders, names in os.walk(path):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        if (seen := seen + len(folders) + len(names)) > MAX_FILES:
            raise InputError(f"{path}: more than {MAX_FILES:,} files; name the job's own")
        for name in sorted(names):
            dump = _DUMP_NAME.fullmatch(name) and re.search("trace|rank|dump|fr_", name)
            wanted = dump or _REPORT_NAME.fullmatch(name) or _LOG_NAME.fullmatch(name)
            if wanted and os.path.isfile(Path(parent, name)):  # Opening a FIFO would block.
                files.append(Path(parent, name))
    if not files:
        raise InputError(
            f"{path}: no rank-*.json, *.log, *.out, *.err, *.txt or dump in this folder"
        )
    jobs = {file: int(m[1]) for file in files if (m := _SLURM_LOG_NAME.match(file.name))}
    latest = max(jobs.values(), default=0)
    if (count := len(set(jobs.values()))) > 1:
        notes.append(f"The logs are of {count} Slurm jobs. This is the latest, {latest}.")
    return [file for file in files if jobs.get(file, latest) == latest]
