"""Loads the tables in patterns.txt, and classifies messages by them."""

import re
from importlib import resources

from .findings import OUR_ERRORS, Finding, Kind

Table = list[tuple[Kind | str, re.Pattern[str]]]

_TABLES = resources.files(__package__).joinpath("patterns.txt").read_text()

# In a log whose line breaks are lost, a message ends where one of these starts.
_NEXT = (
    r'Traceback \(most|File "|During handling|The above exc|Original Trace|[WEI]\d{4} \d\d:|=====|'
    r"-----|[A-Z]+:torch\.|\[\d{4}-\d\d-\d\d |srun: |slurmstepd|terminate called|Last error:|"
    r"Exception raised from|Current thread|Thread 0x|\(raylet|\[[WE][\d :.]{0,30}ProcessGroup"
)
_VALUES = {  # Any other is a number.
    "host": "%h",
    "message": "%m",
    "ranks": "%d(?:(?:, | and )%d){0,9999}",
    "signal": "%d|SIG[A-Z]+|Killed|Segmentation|Aborted|Bus|Illegal|Floating|Terminated",
    **dict.fromkeys(("code", "made", "done"), "-?%d"),
}


def compile_pattern(pattern: str) -> re.Pattern[str]:
    pattern = re.sub(r"\{([a-z_]+)\}", lambda m: f"(?P<{m[1]}>{_VALUES.get(m[1], '%d')})", pattern)
    pattern = pattern.replace("%d", "[0-9]{1,9}").replace("%h", r"\w[\w.-]{0,80}")
    return re.compile(pattern.replace("%m", rf"(?:(?!{_NEXT}).){{0,2000}}"), re.MULTILINE)


def table(name: str) -> Table:
    section = _TABLES.split(f"\n[{name}]")[1].partition("\n\n")[0]
    rows = (row.split(None, 1) for row in section.splitlines() if not row.lstrip().startswith("#"))
    return [(Kind.__members__.get(key, key), compile_pattern(pattern)) for key, pattern in rows]


LIBRARY_FRAME = re.compile(r'File "[^"]*(?:-packages[/\\]|/lib(?:64)?/python\d|<frozen |/torch/)')
OTHERS = dict(table("others"))
_MEANINGS = table("meanings")
_NAMED = compile_pattern(r"\branks? {ranks}\b")
_LABEL = compile_pattern(r"\sranks? {ranks}: ")
_PAIR = compile_pattern(r"\brank (%d) sends \d+ x \w+ to rank (%d)\b")


def classify(finding: Finding) -> Finding:
    """Sets the kind, the ranks blamed and the peer from the message."""
    first_line, lists = finding.message.partition("\n")[0], []
    for kind, pattern in _MEANINGS:
        if isinstance(kind, Kind) and (match := pattern.search(first_line)):
            finding.kind, finding.peer = kind, match.groupdict().get("host", "")
            lists = [match.groupdict().get("ranks", "")]
            break
    if finding.kind in OUR_ERRORS:  # A mismatch lists the minority, and then "the other 3".
        pairs = [set(pair) for pair in _PAIR.findall(finding.message)]
        lists = list(set.intersection(*pairs) or set.union(*pairs)) if pairs else []
        lists = lists or _LABEL.findall(finding.message.partition(" the other ")[0])
        if finding.kind is not Kind.MISMATCH:
            lists = _NAMED.findall(first_line)[:1] or lists
    finding.blames = tuple(sorted({int(r) for ranks in lists for r in re.findall(r"\d+", ranks)}))
    return finding
