"""Expands the user's paths into reports and logs, and reads them."""

import gzip
import io
import os
import re
import sys
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from .findings import Evidence
from .limits import MAX_FILES, MAX_REPORT_BYTES, InputError, check_log_size
from .logs import read_log
from .reports import DamagedReport, Report, latest_job, parse_report

_STDIN = Path("-")
_REPORT_NAME = re.compile(r"rank-(\d{1,9})-(\w+).*\.json(\.gz)?")
_LOG_NAME = re.compile(r"(std(out|err)|.*\.(log|out|err|txt|[oe]\d+))(\.\d+)?(\.gz)?", re.I)
_SLURM_LOG_NAME = re.compile(r"slurm-(\d+)\.(out|err)")
_REPORT_START = re.compile(rb'\W*\{\s*"(version|job|calls)"')
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive",
    b"BZh91AY": "bzip2 data",
    b"\xfd7zXZ": "xz data",
    b"\x28\xb5\x2f\xfd": "zstd data",
}


def gather(paths: Iterable[Path]) -> Evidence:
    whole = Evidence()
    files = [file for path in paths for file in _expand(path, whole.notes)]
    if len(files) > MAX_FILES:
        raise InputError(f"{len(files):,} files are past the limit of {MAX_FILES:,}")
    contents, skipped = [], []
    damaged: set[tuple[str, int]] = set()  # Job and rank, from the file's name.
    for file in dict.fromkeys(files):
        try:
            contents.append(_read(file))
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
        except (DamagedReport, OSError) as error:
            skipped.append(f"{file}: {getattr(error, 'strerror', None) or error}")
            if name := _REPORT_NAME.fullmatch(file.name):
                damaged.add((name[2], int(name[1])))
    if not contents:
        more = f" (and {len(skipped) - 1} more)" if len(skipped) > 1 else ""
        raise InputError(f"{skipped[0]}{more}" if skipped else "no input")

    parts = [one for one in contents if isinstance(one, Evidence)]
    if reports := [one for one in contents if isinstance(one, Report)]:
        parts.insert(0, latest_job(reports, damaged))
    if sum(bool(part.findings) for part in parts) > 1:
        whole.notes.append("Several files tell of failures. They are taken to be of one job.")
    for part in parts:
        whole.findings += part.findings
        whole.warnings += part.warnings
        whole.notes += part.notes
    whole.notes += [f"Skipped {one}." for one in skipped]
    return whole


def _read(path: Path) -> Report | Evidence:
    with open(sys.stdin.fileno() if path == _STDIN else path, "rb", closefd=path != _STDIN) as file:
        start = file.peek(64)
        for magic, format_name in _UNREADABLE.items():
            if start.startswith(magic):
                raise OSError(f"{format_name}; unpack it first")
        gunzip = _Gunzip(file) if start.startswith(b"\x1f\x8b") else None
        content: io.BufferedReader[Any] = io.BufferedReader(gunzip) if gunzip else file
        if ".json" in map(str.lower, path.suffixes[-2:]) or _REPORT_START.match(start):
            return parse_report(content.read(MAX_REPORT_BYTES + 1))
        check_log_size(os.fstat(file.fileno()).st_size)
        evidence = read_log(content)
    if gunzip and gunzip.damaged:
        evidence.notes.insert(0, f"{path} is cut off or damaged. Only its start was read.")
    return evidence


class _Gunzip(io.RawIOBase):
    """Reads gzip data, and treats damage as the end of the file."""

    def __init__(self, file: io.BufferedReader) -> None:
        self._file = gzip.GzipFile(fileobj=file)
        self.damaged = False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            return 0 if self.damaged else self._file.readinto1(buffer)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.damaged = True
            return 0


def _expand(path: Path, notes: list[str]) -> list[Path]:
    if path != _STDIN and not os.path.exists(path):
        raise InputError(f"{path}: no such file or folder")
    if not os.path.isdir(path):
        return [path]
    files = _search(path)
    if not files:
        raise InputError(f"{path}: no rank-*.json, *.log, *.out, *.err or *.txt in this folder")
    jobs = {file: int(m[1]) for file in files if (m := _SLURM_LOG_NAME.match(file.name))}
    latest = max(jobs.values(), default=0)
    if (count := len(set(jobs.values()))) > 1:
        notes.append(f"The logs are of {count} Slurm jobs. This is the latest, {latest}.")
    return [file for file in files if jobs.get(file, latest) == latest]


def _search(folder: Path) -> list[Path]:
    """Looks in subfolders too, where torchrun's --log-dir and mpirun's --output put logs."""
    files, seen = [], 0
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        seen += len(folders) + len(names)
        if seen > MAX_FILES:
            raise InputError(f"{folder}: more than {MAX_FILES:,} files; name the job's own")
        for name in sorted(names):
            wanted = _REPORT_NAME.fullmatch(name) or _LOG_NAME.fullmatch(name)
            # Only regular files: opening a FIFO would block.
            if wanted and os.path.isfile(path := Path(parent, name)):
                files.append(path)
    return files
