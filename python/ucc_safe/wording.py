"""Phrases that messages share."""

from collections.abc import Iterable


def name_ranks(ranks: Iterable[int], most: int = 16) -> str:
    """Returns "rank 3" or "ranks 1, 2 and 5". Those past the first `most` are only counted."""
    names = [str(rank) for rank in sorted(set(ranks))]
    if len(names) > most:
        names[most:] = [f"{len(names) - most} more"]
    if len(names) < 2:
        return f"rank {names[0]}" if names else "no rank"
    return f"ranks {', '.join(names[:-1])} and {names[-1]}"
