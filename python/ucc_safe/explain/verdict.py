"""Picks the cause. It follows which rank blames which, because hosts' clocks may differ."""

from collections import Counter
from dataclasses import dataclass, field

from ..wording import name_ranks
from .findings import FROM_LAUNCHER, Finding, Kind, place_of

_NAMES_A_CAUSE = (Kind.PEER, Kind.MISMATCH, Kind.TIMEOUT, Kind.BOOTSTRAP)
_FATAL = (Kind.EXCEPTION, Kind.CRASH)
_WAITING = (Kind.WAITED, Kind.LOST_CONNECTION)
# If none of our errors names a cause, the first of these kinds is taken.
_FALLBACKS = (_FATAL, (Kind.KILLED,), (Kind.PRINTED,), (Kind.ABORTED,), (Kind.EXITED,))


@dataclass
class Verdict:
    cause: Finding | None = None
    doubt: str = ""  # Why there is no cause, or why it is not certain.
    clue: str = ""  # Further detail from the output of the rank at fault.
    also: list[Finding] = field(default_factory=list)  # Failures that the cause does not explain.
    followed: list[Finding] = field(default_factory=list)


def judge(findings: list[Finding]) -> Verdict:
    by_rank = _one_per_rank(findings)
    failures = [f for f in findings if f.rank is None or by_rank[f.rank] is f]
    if any(failure.kind in _NAMES_A_CAUSE for failure in failures):
        verdict = _follow_blame(failures, by_rank)
    else:
        verdict = _pick_by_kind(failures)
    cause = verdict.cause
    for failure in failures:
        if failure is cause or (cause and _repeats_cause(failure, cause)):
            continue
        if failure.kind in (*_FATAL, Kind.KILLED):
            verdict.also.append(failure)
        elif failure.kind not in (Kind.PRINTED, Kind.CANCELLED):
            verdict.followed.append(failure)
    if cause and cause.rank is not None and cause.host is None:
        named = (f for f in findings if f.rank == cause.rank and f.host)
        places = [place_of(cause.rank, f.message) for f in findings if cause.rank in f.blames]
        places += [(f.host, f.pid) for f in named]
        cause.host, cause.pid = next((place for place in places if place[0]), (None, None))
    return verdict


def _one_per_rank(findings: list[Finding]) -> dict[int, Finding]:
    """Keeps each rank's first own error. Later ones, and the launcher's, only follow from it."""

    def precedence(finding: Finding) -> int:
        if finding.kind is Kind.KILLED:
            return 1
        return 2 if finding.kind is Kind.PRINTED else 3 if finding.kind in FROM_LAUNCHER else 0

    by_rank: dict[int, Finding] = {}
    for finding in sorted(findings, key=precedence):
        if finding.rank is not None:
            by_rank.setdefault(finding.rank, finding)
    return by_rank


def _repeats_cause(failure: Finding, cause: Finding) -> bool:
    if cause.kind in (Kind.MISMATCH, Kind.TIMEOUT, Kind.BOOTSTRAP):
        return failure.kind is cause.kind and failure.blames == cause.blames
    return failure.rank is not None and failure.rank == cause.rank


def _follow_blame(failures: list[Finding], by_rank: dict[int, Finding]) -> Verdict:
    roots: dict[Finding, Finding | None] = {}  # None if the blame goes in a cycle.
    for failure in (failure for failure in failures if failure.kind in _NAMES_A_CAUSE):
        path: dict[Finding, None] = {}
        step = failure
        while step not in roots and step not in path and (earlier := _earlier_cause(step, by_rank)):
            path[step] = None
            step = earlier
        root = None if step in path else roots.get(step, step)
        roots.update(dict.fromkeys([*path, failure], root))
    found = [root for root in roots.values() if root is not None]
    if not found:
        return _blame_cycle(list(roots))
    votes = Counter(_at_fault(root) for root in found)
    # Prefer a rank's own error to a PeerError about it.
    root = max(found, key=lambda root: (root.kind is not Kind.PEER, votes[_at_fault(root)]))
    verdict = Verdict(
        _as_cause(root) if root.kind is Kind.PEER else root, clue=_clue(root, by_rank)
    )
    others = {rank for ranks in votes for rank in ranks} - {
        *_at_fault(root),
        root.rank,
    }
    if others := {r for r in others if r not in by_rank or by_rank[r].kind not in _FATAL}:
        verdict.doubt = f"Other errors blame {name_ranks(others)}."
    return verdict


def _earlier_cause(finding: Finding, by_rank: dict[int, Finding]) -> Finding | None:
    """Returns the earlier finding that explains this one, if the blamed rank left any."""
    explains = {
        Kind.PEER: (*_FATAL, *_NAMES_A_CAUSE, Kind.ABORTED),
        Kind.BOOTSTRAP: _FATAL,
        # The late rank was still alive, so only its own timeout can explain this one.
        Kind.TIMEOUT: (Kind.TIMEOUT,),
    }.get(finding.kind, ())
    blamed = (by_rank.get(rank) for rank in finding.blames if rank != finding.rank)
    return next((other for other in blamed if other and other.kind in explains), None)


def _clue(root: Finding, by_rank: dict[int, Finding]) -> str:
    """Finds an error that was hidden, as by `finally: dist.barrier()` or by printing it."""
    for own in (by_rank[rank] for rank in root.blames if rank in by_rank):
        if own.while_handling:
            return f"Rank {own.rank} was handling {own.while_handling}"
        if own.kind is Kind.PRINTED:
            return f"Rank {own.rank} had printed {own.message}"
        if own.kind is Kind.EXITED:
            return f"Rank {own.rank} {own.message}."
    return ""


def _at_fault(root: Finding) -> tuple[int, ...]:
    if root.kind in _NAMES_A_CAUSE:
        return root.blames
    return () if root.rank is None else (root.rank,)


def _as_cause(error: Finding) -> Finding:
    """Turns a PeerError into a finding about the rank that it blames."""
    message = error.message.partition(" cannot finish: ")[2] or error.message
    rank = error.blames[0] if len(error.blames) == 1 else None
    return Finding(Kind.PEER, message, rank, blames=error.blames)


def _blame_cycle(errors: list[Finding]) -> Verdict:
    ranks = name_ranks(rank for error in errors for rank in error.blames)
    if timeouts := [error for error in errors if error.kind is Kind.TIMEOUT]:
        doubt = f"This is a deadlock: {ranks} wait for each other, in different calls."
        return Verdict(timeouts[0], doubt)
    return Verdict(doubt=f"{ranks} blame each other, as when the network between them fails")


def _pick_by_kind(failures: list[Finding]) -> Verdict:
    waiting = [failure for failure in failures if failure.kind in _WAITING]
    cancelled = next((failure for failure in failures if failure.kind is Kind.CANCELLED), None)
    exited = {failure.kind for failure in failures} & {Kind.EXITED, Kind.ABORTED}
    for kinds in _FALLBACKS:
        cause = next((failure for failure in failures if failure.kind in kinds), None)
        if cause is None:
            continue
        if cause.kind is Kind.PRINTED:
            if cancelled and not waiting and not exited:
                break
            doubt = "Nothing marks this traceback as uncaught, so it may have been handled."
            return Verdict(cause, doubt)
        if cause.kind is Kind.EXITED and any(failure.rank is None for failure in waiting):
            break  # The rank that exited may be the one that was waiting.
        return Verdict(cause)
    if not waiting:
        return Verdict(cancelled, "" if cancelled or not failures else "no rank said why it ended")
    doubt = "every error is a rank's complaint about a peer"
    if quiet := [e.rank for e in failures if e.kind is Kind.STOPPED and e.rank is not None]:
        doubt += f". Look at {name_ranks(quiet)}, which made none and may have been stuck"
    else:
        doubt += ". Look for a rank that made none, or for output that is missing here"
    return Verdict(doubt=doubt)
