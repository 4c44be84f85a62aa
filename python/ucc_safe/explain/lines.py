"""Decodes a log, and splits the launchers' prefixes from its lines."""

import functools
import io
import json
import re
from collections.abc import Iterator
from typing import NamedTuple

from .limits import MAX_LINE, check_log_size

CHUNK_SIZE = 1 << 18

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
# After a shrink there are several prefixes, and the first one is the current rank.
_TORCH_PREFIX = re.compile(r"\[rank(\d{1,9})\]:(?: \[rank\d{1,9}\]:)*")


class Origin(NamedTuple):
    """The process that wrote a line, as far as its prefixes tell."""

    task: int | None = None  # From srun or mpirun. Equals the rank, unless they run torchrun.
    local_rank: int | None = None  # From torchrun.
    rank: int | None = None  # From torch, which marks uncaught exceptions and its C++ log.


def chunks(log: io.BufferedReader) -> Iterator[str]:
    """Yields blocks of whole lines, separated by "\\n" and without colour codes."""
    # Given three bytes, detect_encoding goes by the byte order mark alone.
    with io.TextIOWrapper(log, json.detect_encoding(log.peek(3)[:3]), "replace") as file:
        size = 0
        while text := file.read(CHUNK_SIZE) + file.readline(CHUNK_SIZE):
            size += len(text)
            check_log_size(size)
            # A log copied from a web page has no-break spaces.
            yield without_colour(text).replace("\xa0", " ").removesuffix("\n")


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
