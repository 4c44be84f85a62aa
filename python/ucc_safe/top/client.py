"""Finds the Unix socket of a job's process, and reads the state of the job from it."""

import contextlib
import json
import os
import socket
from pathlib import Path
from typing import Any

VERSION = 1
View = dict[str, Any]  # As docs/top.md describes it.

_PREFIX = "@ucc_safe/top/"
_TIMEOUT_SECONDS = 15
_MAX_BYTES = 1 << 29


class NoJob(Exception):
    """The job cannot be shown. The message says why."""


def read_view(pid: int) -> View:
    try:
        names = _sockets_of(pid)
    except FileNotFoundError:
        raise NoJob(f"there is no process {pid}") from None
    except PermissionError:
        raise NoJob(f"process {pid} belongs to another user") from None
    for relative in () if names else _relatives(pid):
        with contextlib.suppress(OSError):
            names = names or _sockets_of(relative)
    if not names:
        raise NoJob(f"process {pid} is in no ucc_safe job of two ranks or more")
    # A process may also have a side group, or what is left of an earlier job.
    return max((_read(pid, name) for name in names), key=lambda view: int(view.pop("groups")))


def _sockets_of(pid: int) -> list[str]:
    """Takes only names whose sockets the process holds, so that nobody else can answer for it."""
    held = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(os.readlink(descriptor))
    table = Path(f"/proc/{pid}/net/unix").read_text(errors="replace")
    rows = [row for row in map(str.split, table.splitlines()) if len(row) == 8]
    return sorted({r[7] for r in rows if r[7].startswith(_PREFIX) and f"socket:[{r[6]}]" in held})


def _relatives(pid: int) -> list[int]:
    """A launcher's ranks are its descendants, and a data loader's rank is its ancestor.

    Stopped processes come last, since they cannot answer.
    """
    parents, is_stopped = {}, {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError, ValueError):
            state, parent = path.read_bytes().rpartition(b")")[2].split()[:2]
            process = int(path.parent.name)
            parents[process], is_stopped[process] = int(parent), state in b"Tt"
    relatives, generation = [], {pid}
    for _ in range(3):
        generation = {child for child, parent in parents.items() if parent in generation}
        relatives += sorted(generation)
    for _ in range(2):  # A fork server is between a rank and its workers.
        pid = parents.get(pid, 0)
        relatives.append(pid)
    return sorted(relatives, key=lambda relative: is_stopped.get(relative, False))


def _read(pid: int, name: str) -> View:
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.settimeout(_TIMEOUT_SECONDS)
            connection.connect("\0" + name[1:])
            with connection.makefile("rb") as stream:
                lines = stream.read(_MAX_BYTES).splitlines()
    except TimeoutError:
        raise NoJob(f"process {pid} does not answer; try another of the job's") from None
    except OSError as error:
        raise NoJob(
            f"cannot connect to process {pid}: {error.strerror}. If it is in a container, run this "
            "there."
        ) from None
    if not lines:
        raise NoJob(f"process {pid} closed the connection; it answers only its own user")
    with contextlib.suppress(ValueError):
        view: View = json.loads(lines[0])
        if view["version"] != VERSION:
            raise NoJob(f"process {pid} runs another version of ucc_safe; use that one")
        view["ranks"] = sorted(map(json.loads, lines[1:]), key=lambda rank: rank["rank"])
        if len(view["ranks"]) == view["world_size"]:
            return view
    raise NoJob(f"the answer of process {pid} was cut short")
