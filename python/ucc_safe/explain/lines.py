"""Turns the bytes of a log into lines, and takes off what launchers put in front of them."""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Iterator
from io import BufferedIOBase
from typing import NamedTuple

from .findings import InputError
from .limits import MAX_LINE, MAX_LOG_BYTES

CHUNK_BYTES = 1 << 18
LOG_TOO_LARGE = f"a log past the limit of {MAX_LOG_BYTES >> 30} GiB: pass its end, with `tail -c`"

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_LAUNCHER_PREFIX = re.compile(
    r"""
    (?: \d{4}-\d\d-\d\d[T ][\d:.,]{8,20}(?:Z|[+-]\d\d:?\d\d)?[ ]    # kubectl, docker, CI
      | \[?\w{3}[ ]\w{3}[ ][ \d]\d[ ][\d:]{8}[ ]\d{4}\]? )?         # Open MPI's time stamp
    (?: \[[^\s,\]]+,(\d{1,9})\](?:\[[^\s\]]+\])?<std\w{3}>:         # Open MPI
      | \[(\d{1,9})\][ ]                                            # MPICH
      | [ ]{0,8}(\d{1,9}):[ ] )?                                    # srun
    (?: \[(?!rank)[A-Za-z_]+(\d{1,9})\]: )?                         # torchrun --tee
    """,
    re.VERBOSE,
)
# Anywhere in the line, since it may follow a progress bar or another rank's unfinished line.
# Each further init_process_group, as in a shrink, puts the new rank in front of the old.
_TORCH_PREFIX = re.compile(r"\[rank(\d{1,9})\]:(?: \[rank\d{1,9}\]:)*")


class Origin(NamedTuple):
    """Who wrote a line."""

    task: int | None = None  # As srun or mpirun count. It is the rank unless torchrun is inside.
    local_rank: int | None = None  # From torchrun.
    rank: int | None = None  # From torch, which marks uncaught exceptions and its C++ log.


def chunks(log: BufferedIOBase) -> Iterator[str]:
    """Yields runs of whole lines, separated by "\\n" alone and free of colour codes."""
    data = log.read(CHUNK_BYTES)
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # PowerShell's `>`
    decoder = codecs.getincrementaldecoder("utf-16" if utf16 else "utf-8-sig")("replace")
    size, rest = 0, ""
    while data:
        size += len(data)
        if size > MAX_LOG_BYTES:
            raise InputError(LOG_TOO_LARGE)
        text = rest + decoder.decode(data)
        end = max(text.rfind("\n"), text.rfind("\r", 0, -1)) + 1  # Never between CR and LF.
        text, rest = text[:end], text[end:][-CHUNK_BYTES:]
        yield _clean(text)
        data = log.read(CHUNK_BYTES)
    yield _clean(rest)


def _clean(text: str) -> str:
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    # A log copied from a web page has no-break spaces.
    return without_colour(text).replace("\xa0", " ").removesuffix("\n")


def without_colour(text: str) -> str:
    return _COLOUR.sub("", text) if "\x1b" in text else text


def split_prefix(line: str) -> tuple[Origin, str]:
    prefix = _LAUNCHER_PREFIX.match(line)
    assert prefix is not None  # Every part of it is optional.
    start, rank = prefix.end(), None
    if torch := _TORCH_PREFIX.search(line, start):
        start, rank = torch.end(), torch[1]
    return _origin(prefix.groups(), rank), line[start : start + MAX_LINE]


@functools.lru_cache(maxsize=4096)
def _origin(labels: tuple[str | None, ...], rank: str | None) -> Origin:
    openmpi, mpich, srun, tee = labels
    return Origin(*(int(n) if n else None for n in (openmpi or mpich or srun, tee, rank)))
