"""Undoes what terminals, log collectors and pasting do to a log, and splits off the prefixes."""

import html
import json
import re
from collections.abc import Iterator
from typing import Any

from .findings import Process
from .patterns import compile_pattern, table

COLOUR = re.compile(r"(?:\x1b|\^\[|#033|\ufffd|\u241b)\[[\d;?]{0,20}[A-Za-z]|\[[\d;]{1,9}m")
_RICH_FRAME = re.compile(r"│ (\S{1,500}\.py):(\d+) in ([\w<>]+) *│")
_JSON_TEXT = ("log", "message", "msg", "text", "textPayload", "exc_info", "exception", "traceback")
_RANK = r"\[rank{rank}\]:(?: \[rank%d\]:){0,99}"  # After a shrink, the first is current.
# Names of groups must differ within one expression, so each row's get a number.
_ROWS = [
    (key, re.sub(r"(\(\?P<\w+)", rf"\g<1>{number}", row.pattern))
    for number, (key, row) in enumerate(table("prefixes"))
]
_PREFIX = compile_pattern(rf"(?: ?(?:{'|'.join(r for _, r in _ROWS)})){{0,8}}(?: {{0,8}}{_RANK})?")
_TAG = compile_pattern("|".join([rf"(?:\b%d: )?{_RANK}", *(r for key, r in _ROWS if key == "tag")]))


def clean(text: str) -> str:
    """Takes and returns whole lines."""
    text = re.sub(r"<br ?/?>", "\n", _unwrap(text).replace("\xa0", " "))
    text = re.sub(r"\n\{.*\}[ \t]*(?=\n)", _json_line, f"\n{text}\n")
    text = re.sub(r"\n\|.*\|[ \t]*(?=\n)", _table_row, text)
    text = _RICH_FRAME.sub(r'  File "\1", line \2, in \3', text)
    if "&quot;" in text or "&lt;" in text:
        text = re.sub(r"&#?\w{1,8};", lambda entity: html.unescape(entity[0]), text)
    if "\\n  File " in text:  # A traceback inside a string literal.
        text = text.replace("\\n", "\n").replace('\\"', '"').replace("\\'", "'")
    return COLOUR.sub("", text).replace("\r", "\n").strip("\n")


def _unwrap(text: str) -> str:
    """Joins lines that a terminal wrapped. The sign is that unrelated lines are the longest."""
    lines = text.split("\n")
    width = max(map(len, lines))
    # In a traceback, the ^^^ under a line of source is as long as that line.
    longest = [line for line in lines if len(line) == width and not line.endswith(("^", "~"))]
    shapes = {re.sub(r"[\d ]", "", line) for line in longest}
    if not 72 <= width <= 320 or len(shapes) < 2:
        return text
    return re.sub(rf"(?m)^(.{{{width}}})\n(?! *\d+: |\[\w+[],])", r"\1", text)


def _json_line(line: re.Match[str]) -> str:
    try:
        record = json.loads(line[0], strict=False)
    except (ValueError, RecursionError):
        return line[0]
    text = "\n".join(record[key] for key in _JSON_TEXT if isinstance(record.get(key), str))
    label = f"\n{record['rank']}: "[:12] if str(record.get("rank")).isdigit() else "\n"
    return "".join(label + part for part in text.splitlines()) or line[0]


def _table_row(row: re.Match[str]) -> str:
    """Makes a line of each cell of a Markdown table."""
    return re.sub(r"\\([][|_*<>])", r"\1", re.sub(r"(?<!\\)\| ?", "\n", row[0]))


def named_fields(match: re.Match[str]) -> dict[str, Any]:
    """Returns the parts of a Process that a match gives."""
    found = {name.rstrip("0123456789"): text for name, text in match.groupdict().items() if text}
    return {n: t if n == "host" else int(t) for n, t in found.items() if n in Process._fields}


def split_line(line: str) -> Iterator[tuple[Process, str]]:
    """Yields each part of a line that has a prefix of its own, with the process that wrote it."""
    start = 0
    while start < len(line) and (prefix := _PREFIX.match(line, start)):
        tag = _TAG.search(line, max(prefix.end(), start + 1))
        start = tag.start() if tag else len(line)
        if text := line[prefix.end() : start].rstrip(" \t`"):
            yield Process(**named_fields(prefix)), text
