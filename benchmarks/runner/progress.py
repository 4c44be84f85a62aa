"""A status line that is drawn only on a terminal."""

import shutil
import sys


def show(text: str) -> None:
    if sys.stderr.isatty():
        width = shutil.get_terminal_size().columns - 1
        print(f"\r\x1b[K{text[:width]}", end="", file=sys.stderr, flush=True)


def say(text: str) -> None:
    """Prints to stdout, in place of the status line."""
    show("")
    print(text, flush=True)


def complain(text: str) -> None:
    show("")
    print(text, file=sys.stderr, flush=True)
