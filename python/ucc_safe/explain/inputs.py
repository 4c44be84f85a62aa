"""Finds the reports and logs that the user's paths stand for, and reads them."""

from __future__ import annotations

import gzip
import os
import re
import sys
import zlib
from collections.abc import Iterable
from io import BufferedIOBase, BufferedReader
from pathlib import Path

from .findings import Evidence, InputError
from .limits import MAX_FILES, MAX_LOG_BYTES, MAX_REPORT_BYTES
from .lines import LOG_TOO_LARGE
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
    pile = _Pile()
    files = [file for path in paths for file in pile.files_of(path)]
    if len(files) > MAX_FILES:
        raise InputError(f"{len(files):,} files are past the limit of {MAX_FILES:,}")
    for file in dict.fromkeys(files):
        try:
            pile.read(file)
        except InputError as error:
            raise InputError(f"{file}: {error}") from None
    return pile.evidence()


class _Pile:
    """What has been read so far."""

    def __init__(self) -> None:
        self._reports: list[Report] = []
        self._damaged: set[tuple[str, int]] = set()  # Job and rank, from the file's name.
        self._logs: list[Evidence] = []
        self._notes: list[str] = []
        self._skipped: list[str] = []

    def files_of(self, path: Path) -> list[Path]:
        if path != _STDIN and not os.path.exists(path):
            raise InputError(f"{path}: no such file or folder")
        if not os.path.isdir(path):
            return [path]
        files = _search(path)
        if not files:
            raise InputError(f"{path}: no rank-*.json, *.log, *.out, *.err or *.txt in this folder")
        jobs = {file: int(m[1]) for file in files if (m := _SLURM_LOG_NAME.match(file.name))}
        if (count := len(set(jobs.values()))) > 1:
            latest = max(jobs.values())
            self._notes.append(f"The logs are of {count} Slurm jobs. This is the latest, {latest}.")
            return [file for file in files if jobs.get(file, latest) == latest]
        return files

    def read(self, path: Path) -> None:
        try:
            source = sys.stdin.fileno() if path == _STDIN else path
            with open(source, "rb", closefd=path != _STDIN) as file:
                self._read(path, file)
        except (DamagedReport, OSError) as error:
            reason = error.strerror if isinstance(error, OSError) and error.strerror else error
            self._skipped.append(f"{path}: {reason}")
            if name := _REPORT_NAME.fullmatch(path.name):
                self._damaged.add((name[2], int(name[1])))

    def _read(self, path: Path, file: BufferedReader) -> None:
        start = file.peek(64)
        for magic, format_name in _UNREADABLE.items():
            if start.startswith(magic):
                raise OSError(f"{format_name}; unpack it first")
        content = _Unzipped(file) if start.startswith(b"\x1f\x8b") else file
        if ".json" in map(str.lower, path.suffixes[-2:]) or _REPORT_START.match(start):
            self._reports.append(parse_report(content.read(MAX_REPORT_BYTES + 1)))
            return
        if os.fstat(file.fileno()).st_size > MAX_LOG_BYTES:
            raise InputError(LOG_TOO_LARGE)
        self._logs.append(read_log(content))
        if isinstance(content, _Unzipped) and content.damaged:
            self._notes.append(f"{path} is cut off or damaged. Only its start was read.")

    def evidence(self) -> Evidence:
        if not self._reports and not self._logs:
            more = f" (and {len(self._skipped) - 1} more)" if len(self._skipped) > 1 else ""
            raise InputError(f"{self._skipped[0]}{more}" if self._skipped else "no input")
        parts = [latest_job(self._reports, self._damaged)] if self._reports else []
        whole = Evidence(notes=self._notes)
        if sum(bool(part.findings) for part in self._logs) + len(parts) > 1:
            whole.notes.append("Several files tell of failures. They are taken to be of one job.")
        for part in parts + self._logs:
            whole.findings += part.findings
            whole.warnings += part.warnings
            whole.notes += part.notes
        whole.notes += [f"Skipped {skipped}." for skipped in self._skipped]
        return whole


class _Unzipped(BufferedIOBase):
    """A gzip file that ends early, rather than fails, where it is damaged."""

    def __init__(self, file: BufferedReader) -> None:
        self._file = gzip.GzipFile(fileobj=file)
        self.damaged = False

    def read(self, size: int | None = -1) -> bytes:
        assert size is not None and size > 0
        data = bytearray()
        try:
            while not self.damaged and (piece := self._file.read1(size - len(data))):
                data += piece
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self.damaged = True
        return bytes(data)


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
            # A pipe in the folder would block us for ever.
            if wanted and os.path.isfile(path := Path(parent, name)):
                files.append(path)
    return files
