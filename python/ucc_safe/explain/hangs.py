"""Finds whom a hung job was waiting for, from the calls that its ranks timed out in."""

from ..wording import name_ranks
from .findings import Evidence, Finding, Kind, Position
from .patterns import OTHERS

_Group = dict[int, Position]
_MAX_LEAD = 16  # Ranks whose numbers are further apart count the calls of different groups.


def explain_hang(evidence: Evidence) -> Finding | None:
    timeouts = [finding for finding in evidence.findings if finding.kind is Kind.WAITED]
    _add_watchdogs({t.rank: t for t in reversed(timeouts) if t.rank is not None}, evidence)
    groups = [group for group in evidence.positions.values() if _pending(group)]
    waiting = {rank for group in groups for rank in _pending(group)}
    waiting |= {timeout.rank for timeout in timeouts if timeout.rank is not None}
    if not waiting:
        return None
    message = "\n".join(map(_describe, groups)) or timeouts[0].message
    absent = [_absent(group) for group in groups]
    late = set().union(*absent) - waiting  # Those at the end of a chain of waits.
    # A launcher stops ranks before all have timed out, so silence counts only for a few.
    silent = evidence.ranks - waiting - {f.rank for f in evidence.findings if f.peer}
    if len(silent) > max(len(waiting) // 3, 1):
        silent = set()
    if mismatch := _find_mismatch(groups, by_number=False):
        return mismatch
    if len(waiting) == 1 < len(late):  # An extra call is likelier than so many stuck ranks.
        return Finding(Kind.MISMATCH, message, blames=tuple(waiting))
    if blames := tuple(sorted(late or silent)):
        waiter = timeouts[0] if timeouts else Finding(Kind.WAITED)
        return Finding(Kind.WAITED, message, waiter.process, blames, stack=waiter.stack)
    if mismatch := _find_mismatch(groups, by_number=True):
        return mismatch
    if len(groups) > 1 and all(absent):
        cycle = tuple(sorted(set().union(*absent)))
        return Finding(Kind.TIMEOUT, f"a deadlock: each waits for another\n{message}", blames=cycle)
    return None


def _add_watchdogs(timeouts: dict[int, Finding], evidence: Evidence) -> None:
    """A watchdog's timeout gives the call, and only the line after it gives the group."""
    groups = evidence.positions
    names = {(r, p.number): name for name, g in groups.items() for r, p in _pending(g).items()}
    matches = {r: m for r, t in timeouts.items() if (m := OTHERS["watchdog"].search(t.message))}
    one_group = all(rank == int(match["rank"]) for rank, match in matches.items())
    for rank, match in matches.items():
        number, call = int(match["number"] or 0), match["call"]
        name = names.get((rank, number), "0" if one_group else None)
        if name is None or call in ("SEND", "RECV", "COALESCED"):  # Messages are numbered apart.
            name = f"{call} {number}"
        elif match["count"] and call in ("ALLREDUCE", "BROADCAST"):
            call += f" of size {match['count']}"
        groups.setdefault(name, {})[rank] = Position(number, True, call)


def _pending(group: _Group) -> _Group:
    return {rank: position for rank, position in group.items() if position.waiting}


def _absent(group: _Group) -> set[int]:
    first = min(position.number for position in _pending(group).values())
    return {rank for rank, position in group.items() if position.number < first}


def _find_mismatch(groups: list[_Group], by_number: bool) -> Finding | None:
    """Blames the ranks outside the largest set that agrees on the call, or on its number."""
    for group in groups:
        pending = _pending(group)
        first, last = min(pending.values()).number, max(pending.values()).number
        sets: dict[int | str, list[int]] = {}
        for rank, (number, _, call) in sorted(pending.items(), key=lambda item: -item[1].number):
            if by_number or (call and number == first):
                sets.setdefault(number if by_number else call, []).append(rank)
        if len(sets) > 1 and last - first <= _MAX_LEAD:
            # A tie between numbers blames those behind, and one between calls blames all.
            largest, *others = sorted(sets.values(), key=len, reverse=True)
            tie = largest if len(largest) == len(others[0]) and not by_number else []
            blames = tuple(sorted(rank for ranks in [tie, *others] for rank in ranks))
            return Finding(Kind.MISMATCH, _describe(group), blames=blames)
    return None


def _describe(group: _Group) -> str:
    ranks: dict[str, list[int]] = {}
    for rank, (number, waiting, call) in group.items():
        state = f"waited in call {number}: {call}" if waiting else f"last made call {number}"
        ranks.setdefault(state.removesuffix(": "), []).append(rank)
    return "\n".join(f"{name_ranks(them)} {state}" for state, them in ranks.items())
