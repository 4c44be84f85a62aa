"""The record of a launch, and readers for the variables that launchers set."""

import os
import re
from dataclasses import dataclass

_MAX_RANKS = 2**31 - 1
SET_VARIABLES = "set RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR and MASTER_PORT"


@dataclass(frozen=True)
class Launch:
    """How this process was launched."""

    rank: int
    world_size: int
    local_rank: int
    launcher: str  # A name from the table in docs/clusters.md.


ALONE = Launch(rank=0, world_size=1, local_rank=0, launcher="none")


def text(name: str) -> str:
    """Returns a variable that the launcher should have set."""
    if value := os.environ.get(name):
        return value
    raise ValueError(f"the launcher did not set {name}: {SET_VARIABLES}")


def integer(name: str, lowest: int, highest: int = _MAX_RANKS) -> int:
    value = text(name).strip()
    if re.fullmatch(r"-?[0-9]{1,10}", value) and lowest <= int(value) <= highest:
        return int(value)
    raise ValueError(f"{name} is {value!r}, but must be a number from {lowest} to {highest}")
