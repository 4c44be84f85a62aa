"""Any log gives one printable screen or a clear refusal."""

import sys

import atheris

with atheris.instrument_imports(include=["ucc_safe"]):
    from ucc_safe.explain import InputError
    from ucc_safe.explain.findings import Evidence
    from ucc_safe.explain.logs import LogReader
    from ucc_safe.explain.rank_map import RankMap
    from ucc_safe.explain.render import render
    from ucc_safe.explain.verdict import judge

SCREEN_LINES = 50


def check(data):
    try:
        evidence = Evidence()
        rank_map = RankMap(evidence)
        LogReader(evidence, rank_map).read([data.decode(errors="ignore")])
        rank_map.finish()
    except InputError:
        return
    lines = render(judge(evidence), evidence).text.split("\n")
    assert len(lines) <= SCREEN_LINES and all(line.isprintable() for line in lines)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
