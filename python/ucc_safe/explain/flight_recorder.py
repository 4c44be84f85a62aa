"""Reads where a rank was from its Flight Recorder dump."""

import pickletools
import re
import reprlib
from typing import Any

from .findings import Evidence, Finding, Kind, Position, Process
from .limits import check_process_count
from .reports import DamagedFile, required

_SCALARS = re.compile(r"BININT[12]?|LONG1|BINFLOAT|(SHORT_)?BINUNICODE")
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_ITEM_COUNTS = {"APPEND": 1, "SETITEM": 2, "TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_SIZES = reprlib.Repr()
_SIZES.maxlevel = 2


def load_plain_pickle(data: bytes) -> Any:
    """Builds only lists, dicts and scalars. `pickle` can run code, or allocate without bound."""
    stack: list[Any] = []
    marks: list[int] = []
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        if (name := opcode.name) in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in ("BINPUT", "LONG_BINPUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif name == "MARK":
            marks.append(len(stack))
        elif name in _CONSTANTS or _SCALARS.fullmatch(name):
            stack.append(_CONSTANTS.get(name, argument))
        elif name in ("EMPTY_DICT", "EMPTY_LIST", "EMPTY_TUPLE"):
            stack.append({} if name == "EMPTY_DICT" else [])
        elif name.startswith(("TUPLE", "APPEND", "SETITEM")):
            start = -_ITEM_COUNTS[name] if name in _ITEM_COUNTS else marks.pop()
            items, stack[start:] = stack[start:], []
            if name.startswith("SETITEM"):  # Only str keys, whose hashes cannot be made to collide.
                stack[-1].update(zip(map(str.__str__, items[::2]), items[1::2], strict=True))
            elif name.startswith("APPEND"):
                stack[-1].extend(items)
            else:
                stack.append(items)
        elif name not in ("PROTO", "FRAME", "STOP"):
            raise DamagedFile(f"a pickle that holds more than plain data ({name})")
    return stack.pop()


def add_dump(dump: Any, rank: int, to: Evidence) -> None:
    entries, groups = required(dump, "entries", list), required(dump, "pg_config", dict)
    lists = {name: required(config, "ranks", str) for name, config in groups.items()}
    members = {text: [*map(int, re.findall(r"\d{1,9}", text))] for text in set(lists.values())}
    positions = dict.fromkeys(groups, Position(0, False))
    # Gloo only retires its calls. Where calls complete, a retired one may have failed.
    completes = any(entry.get("state") == "completed" for entry in entries)
    stuck = None
    for entry in entries:
        group = required(entry, "process_group", list)[0]
        call = required(entry, "profiling_name", str)[:80].partition(":")[2]
        waiting = entry.get("state") != "completed" and (completes or not entry.get("retired"))
        if waiting and not stuck:
            stuck = Finding(Kind.WAITED, f"waits in {call}", Process(rank), stack=_frames(entry))
            if peer := re.fullmatch(r"(?:send \d+->|recv \d+<-)(\d+)", call):
                pair = {members[lists[group]][int(peer[1])]: Position(0, False)}
                to.positions[f"message of {rank}"] = pair | {rank: Position(1, True, call)}
        if not entry.get("is_p2p") and not positions.get(group, Position(0, False)).waiting:
            if waiting and re.match("all_?reduce|broadcast", call):  # Others' sizes may differ.
                call += f" of size {_SIZES.repr(entry.get('input_sizes'))}"
            positions[group] = Position(required(entry, "collective_seq_id", int), waiting, call)
    for group, position in positions.items():
        to.positions.setdefault(group, {})[rank] = position
    to.findings.append(stuck or Finding(Kind.UNCLEAR, "waits in no call", Process(rank)))
    to.ranks.update([rank], *members.values())
    check_process_count(len(to.ranks))


def _frames(entry: dict[str, Any]) -> list[str]:
    return [
        f'File "{required(frame, "filename", str)[:500]}", line {required(frame, "line", int)}, '
        f"in {required(frame, 'name', str)[:200]}"
        for frame in reversed(entry.get("frames", [])[:200])
    ]
