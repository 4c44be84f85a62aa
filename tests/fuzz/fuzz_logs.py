"""Any log gives one printable screen or a clear refusal."""

import io
import sys

import atheris

with atheris.instrument_imports(include=["ucc_safe"]):
    from ucc_safe.explain import InputError
    from ucc_safe.explain.logs import read_log
    from ucc_safe.explain.render import SCREEN_LINES, render
    from ucc_safe.explain.verdict import judge


def check(data):
    try:
        evidence = read_log(io.BufferedReader(io.BytesIO(data)))
    except InputError:
        return
    lines = render(judge(evidence.findings), evidence).split("\n")
    assert len(lines) <= SCREEN_LINES and all(line.isprintable() for line in lines)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
