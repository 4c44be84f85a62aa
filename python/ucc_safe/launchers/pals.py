"""Reads the layout of a job from the apinfo file that HPE's PALS writes on every node."""

import os
import struct

from .launch import SET_VARIABLES, integer, text

_VERSIONS = range(1, 6)
# The version, the file's size, and for each of four tables its entry size, offset and length.
_HEADER = struct.Struct("iN" + "NNi" * 4)
_TASK = struct.Struct("3i")  # Its local rank, command and node.
_NODE = struct.Struct("i64s")  # Its number and name.
_MAX_BYTES = 1 << 26


def world_size() -> int:
    try:
        return _read_apinfo()[0]
    except ValueError:
        # Containers often lack the file. PALS sets PMI_SIZE, except when it uses PMIx.
        for name in ("PMI_SIZE", "WORLD_SIZE"):
            if os.environ.get(name):
                return integer(name, 1)
        raise


def host_of_rank_zero() -> str:
    return _read_apinfo()[1]


def _read_apinfo() -> tuple[int, str]:
    """Returns the number of tasks and rank 0's host."""
    path = text("PALS_APINFO")
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_BYTES)
        version, *_, tasks_at, tasks, node_size, nodes_at, nodes = _HEADER.unpack_from(data)
        node = _TASK.unpack_from(data, tasks_at)[2]
        name = _NODE.unpack_from(data, nodes_at + node * node_size)[1].partition(b"\0")[0]
        if version not in _VERSIONS or not 0 <= node < nodes <= tasks or not name:
            raise ValueError(f"it has version {version}, {tasks} tasks and {nodes} nodes")
        return tasks, name.decode() if nodes > 1 else "localhost"
    except (OSError, ValueError, OverflowError, struct.error) as error:
        raise ValueError(f"cannot read PALS_APINFO, {path} ({error}): {SET_VARIABLES}") from error
