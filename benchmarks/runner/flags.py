"""Pieces of the command lines. Needs no torch, so that a bad flag is answered at once."""

import argparse
import re
from collections.abc import Callable
from typing import NoReturn

KIB, MIB, GIB = 1 << 10, 1 << 20, 1 << 30
_UNITS = {"G": GIB, "M": MIB, "K": KIB, "": 1}
_LARGEST = 1 << 53  # a float is exact up to here


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {' '.join(message.splitlines())}\n")


def parse_size(text: str) -> int:
    number = r"(?:\d+\.?\d*|\.\d+)(?:E[+-]?\d+)?"
    match = re.fullmatch(rf"({number})\s*(?:([KMG])(?:I?B)?|B)?", text.strip().upper())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 8, 64K or 1.5G")
    size = float(match[1]) * _UNITS[match[2] or ""]
    if size > _LARGEST:
        raise argparse.ArgumentTypeError(f"{text!r} is too large")
    return int(size)


def format_size(size: int) -> str:
    for prefix, unit in _UNITS.items():
        if prefix and size >= unit and size % unit == 0:
            return f"{size // unit} {prefix}iB"
    return f"{size} B"


def at_least(least: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not text.isdecimal() or float(text) < least:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {least} or more")
        if float(text) > _LARGEST:
            raise argparse.ArgumentTypeError(f"{text!r} is too large")
        return int(float(text))

    return parse


def split_commas(words: list[str]) -> list[str]:
    """Lets a list be written with commas or spaces, and drops repeats."""
    return list(dict.fromkeys(name.strip() for word in words for name in word.split(",")))
