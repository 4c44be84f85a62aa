"""Checks that each folder of csrc/ includes only itself and the layers below it."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

# From the lowest up.
LAYERS = [
    "common",
    "kernels",
    "membership",
    "diagnostics",
    "bootstrap",
    "engines",
    "collectives",
    "p2p",
    "runtime",
    "tensors",
    "device",
    "c10d",
    "python",
]
# For each outside library, its headers and the folders that may include them.
LIBRARIES = {
    r"(ATen|c10|torch)/": ("engines/gloo", "tensors", "device", "c10d", "python"),
    r"pybind11/|Python\.h": ("python",),
    r"uc[cpst]/": ("engines/ucc",),
}


def violations(source: Path) -> Iterator[str]:
    for file in sorted([*source.rglob("*.h"), *source.rglob("*.cpp")]):
        name = file.relative_to(source).as_posix()
        layer = name.partition("/")[0]
        if layer not in LAYERS:
            yield f"{name} is in no layer"
            continue
        allowed = LAYERS[: LAYERS.index(layer) + 1]
        for bracket, header in re.findall(r'^#include (["<])(.+)[">]', file.read_text(), re.M):
            if bracket == '"' and header.partition("/")[0] not in allowed:
                yield f"{name} includes {header}, which is not below it"
            for pattern, folders in LIBRARIES.items():
                if bracket == "<" and re.match(pattern, header) and not name.startswith(folders):
                    yield f"{name} includes <{header}>, which is only for {', '.join(folders)}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(__file__).resolve().parents[1] / "csrc")) or None)
