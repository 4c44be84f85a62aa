"""Formatting that messages share."""

from collections.abc import Iterable


def name_ranks(ranks: Iterable[int], most: int = 16) -> str:
    """Returns "rank 3" or "ranks 1, 2 and 5". Those past the first `most` are only counted."""
    names = [str(rank) for rank in sorted(set(ranks))]
    if len(names) > most:
        names[most:] = [f"{len(names) - most} more"]
    if len(names) < 2:
        return f"rank {names[0]}" if names else "no rank"
    return f"ranks {', '.join(names[:-1])} and {names[-1]}"


def printable(line: str, width: int = 300) -> str:
    """Cuts a line, and replaces its control characters so that it cannot command the terminal."""
    line = line if len(line) <= width else line[: width - 3] + "..."
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in line)
