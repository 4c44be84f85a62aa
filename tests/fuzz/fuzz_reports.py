"""Any reports or dumps give one printable screen or a clear refusal. Two blank lines end a file."""

import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["ucc_safe"]):
    from ucc_safe.explain import InputError, explain

SCREEN_LINES = 50


def check(data):
    with tempfile.TemporaryDirectory() as folder:
        for rank, content in enumerate(data.split(b"\n\n\n")[:8]):
            Path(folder, f"rank-{rank}-{rank}.json").write_bytes(content)
        try:
            lines = explain([Path(folder)]).text.split("\n")
        except InputError:
            return
    assert len(lines) <= SCREEN_LINES and all(line.isprintable() for line in lines)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
