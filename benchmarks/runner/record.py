"""The JSON that a run leaves, and where it ran."""

import json
import os
import platform
import re
import sys
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import torch

# Raised when a field changes its meaning or goes away.
VERSION = 1
SHARED_GPU = "# Ranks share a GPU, so these timings mean little."


def processor() -> str:
    match = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return match[1] if match else platform.machine()


def machine() -> dict[str, Any]:
    return {
        "processor": processor(),
        "cores": len(os.sched_getaffinity(0)),
        "system": platform.platform(),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }


def describe_machine() -> str:
    return "{processor}, {cores} cores, Python {python}, torch {torch}".format(**machine())


def write(path: Path, benchmark: str, **fields: object) -> None:
    document = {
        "version": VERSION,
        "benchmark": benchmark,
        "command": [Path(sys.argv[0]).name, *sys.argv[1:]],
        "date": datetime.now(timezone.utc).isoformat(timespec="seconds"),
        "machine": machine(),
        **fields,
    }
    path.write_text(json.dumps(document, indent=1) + "\n")
