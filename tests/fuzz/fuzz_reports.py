"""Any reports give one printable screen or a clear refusal. A line of input is one report."""

import contextlib
import sys

import atheris

with atheris.instrument_imports(include=["ucc_safe"]):
    from ucc_safe.explain import InputError
    from ucc_safe.explain.render import SCREEN_LINES, render
    from ucc_safe.explain.reports import DamagedReport, latest_job, parse_report
    from ucc_safe.explain.verdict import judge


def check(data):
    reports = []
    for line in data.splitlines():
        with contextlib.suppress(DamagedReport, InputError):
            reports.append(parse_report(line))
    if reports:
        evidence = latest_job(reports, set())
        lines = render(judge(evidence.findings), evidence).split("\n")
        assert len(lines) <= SCREEN_LINES and all(line.isprintable() for line in lines)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
