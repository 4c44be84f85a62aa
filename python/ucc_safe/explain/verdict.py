"""Picks the cause. It follows which rank blames which, because hosts' clocks may differ."""

from collections import Counter
from dataclasses import dataclass, field, replace

from ..wording import name_ranks
from .findings import COMM_ERRORS, OUR_ERRORS, SURVIVABLE, Evidence, Finding, Kind, Process
from .hangs import explain_hang
from .patterns import OTHERS, classify, table

_NAME_A_CAUSE = (Kind.PEER, Kind.MISMATCH, Kind.TIMEOUT, Kind.BOOTSTRAP)
_FATAL = (Kind.EXCEPTION, Kind.CRASH, Kind.KILLED)
_OWN = (*_FATAL, Kind.PRINTED, Kind.SIGNAL)
# A rank is represented by its first error. These count only if it has no other, in this order.
_WEAK_EVIDENCE = [Kind.BLAMED, Kind.KILLED, Kind.PRINTED, Kind.SIGNAL]
_WEAK_EVIDENCE += [Kind.STALL, Kind.EXITED, Kind.STOPPED]
_NOT_FAILURES = (Kind.LOGGED, Kind.UNCLEAR, Kind.HANDLED)
_VAGUE = table("vague")


@dataclass
class Verdict:
    cause: Finding | None = None
    doubt: str = ""  # Why there is no cause, or why it is not certain.
    at_fault: list[Process] = field(default_factory=list)
    clues: list[str] = field(default_factory=list)
    also: list[Finding] = field(default_factory=list)  # Failures that the cause does not explain.
    followed: list[Finding] = field(default_factory=list)


def judge(evidence: Evidence) -> Verdict:
    findings = [f for f in evidence.findings if f.kind not in _NOT_FAILURES]
    _infer_ranks(findings)
    by_rank: dict[int | None, Finding] = {}
    for f in sorted(
        findings, key=lambda f: _WEAK_EVIDENCE.index(f.kind) if f.kind in _WEAK_EVIDENCE else -1
    ):
        if f.kind in OUR_ERRORS and not f.blames:  # They may be in the lines after its first.
            classify(f)
        if f.rank is not None:
            by_rank.setdefault(f.rank, f)
    failures = [f for f in findings if by_rank.get(f.rank, f) is f]
    ours = [f for f in failures if f.kind in _NAME_A_CAUSE and (f.blames or f.kind != Kind.PEER)]
    verdict = _follow_blame(ours, by_rank) if ours else _pick_by_kind(failures, by_rank, evidence)
    if not (cause := verdict.cause):
        logged = [f for f in evidence.findings if f.kind in (Kind.LOGGED, Kind.UNCLEAR)]
        verdict.followed = failures + logged
        return verdict
    verdict.at_fault = _at_fault(cause, failures, evidence)
    verdict.clues = _clues(cause, by_rank.get(min(cause.blames, default=None)), evidence)
    ranks = {process.rank for process in verdict.at_fault} - {None}
    for f in (f for f in failures if f.rank not in ranks and f is not cause):
        if f.kind in _FATAL and f.message != cause.message:
            verdict.also.append(f)
        elif f.rank is not None or f.kind in COMM_ERRORS:
            verdict.followed.append(f)
    return verdict


def _at_fault(cause: Finding, failures: list[Finding], evidence: Evidence) -> list[Process]:
    named = (match for f in failures if f.blames for match in OTHERS["place"].finditer(f.message))
    known = evidence.processes | {int(m[1]): Process(int(m[1]), m[2], int(m[3])) for m in named}
    if cause.blames or cause.kind in (*OUR_ERRORS, Kind.CANCELLED, Kind.EXPIRED):
        return [known.get(rank, Process(rank)) for rank in cause.blames]
    if cause.rank is None:
        return [cause.process]
    ranks = {f.rank for f in failures if f.message == cause.message and f.rank is not None}
    return [known[rank] for rank in sorted({cause.rank, *ranks})]


def _infer_ranks(findings: list[Finding]) -> None:
    """Gives a failure that has no prefix to the only rank that is known to have ended that way."""
    reported = {f.rank for f in findings if f.kind in (*COMM_ERRORS, *OUR_ERRORS, Kind.EXCEPTION)}
    suspects: dict[object, dict[int, Process]] = {}
    for f in findings:
        if f.rank is not None and f.rank not in reported:
            suspects.setdefault(_exit_cause(f), {})[f.rank] = f.process
    if None in {f.rank for f in findings if f.kind in COMM_ERRORS}:
        suspects.pop(Kind.EXITED, None)  # The rank that exited may have printed that error.
    for f in findings:
        ranks = suspects.get(_exit_cause(f), {})
        if f.process == Process() and f.kind in _OWN and len(ranks) == 1:
            (f.process,) = ranks.values()


def _exit_cause(finding: Finding) -> object:
    """Returns a key that a process's own output shares with the launcher's line about its exit."""
    if finding.kind is Kind.SIGNAL or (finding.kind is Kind.CRASH and "SIG" not in finding.message):
        return Kind.SIGNAL  # A C++ exception ends in SIGABRT.
    if finding.kind in (Kind.EXCEPTION, Kind.PRINTED, Kind.EXITED):
        return Kind.EXITED
    return finding.message


def _clues(cause: Finding, blamed: Finding | None, evidence: Evidence) -> list[str]:
    """Finds what the cause hides, as `finally: dist.barrier()` or a vague error does."""
    clues = []
    if blamed and blamed.while_handling:
        clues.append(f"Rank {blamed.rank} was handling {blamed.while_handling}")
    elif blamed and blamed.kind in (Kind.PRINTED, Kind.EXITED, Kind.KILLED):
        verb = "had printed " if blamed.kind is Kind.PRINTED else ""
        clues.append(f"Rank {blamed.rank} {verb}{blamed.message}")
    elif cause.while_handling and not cause.blames:
        clues.append(f"while handling {cause.while_handling}")
    for kind, vague in _VAGUE:
        about = (f for f in evidence.findings if f.kind is kind and f.rank in (None, cause.rank))
        if vague.search(cause.message) and (clue := next(about, cause)) is not cause:
            clues.append(clue.message)
    return clues


def _follow_blame(errors: list[Finding], by_rank: dict[int | None, Finding]) -> Verdict:
    """Follows each error to the rank that it blames, until a rank blames no other."""
    steps = {error: _earlier_cause(error, by_rank) for error in errors}
    roots = [step or error for error, step in steps.items() if step not in steps]
    if not roots:
        ranks = tuple(sorted({rank for error in errors for rank in error.blames}))
        if wait := next((e for e in errors if e.kind in (Kind.TIMEOUT, Kind.STALL)), None):
            doubt = f"This is a deadlock: {name_ranks(ranks)} wait for each other."
            return Verdict(replace(wait, blames=ranks), doubt)
        return Verdict(doubt=f"{name_ranks(ranks)} blame each other, as when a network fails")
    votes = Counter(root.blames or (root.rank,) for root in roots)
    # Prefer a rank's own error to a PeerError about it.
    root = max(roots, key=lambda r: (r.kind is not Kind.PEER, votes[r.blames or (r.rank,)]))
    others = {rank for other in roots for rank in other.blames} - {root.rank, *root.blames}
    doubt = f"Other errors blame {name_ranks(others)}." if others else ""
    if root.kind is Kind.PEER:
        root = Finding(Kind.PEER, root.message.split(" cannot finish: ", 1)[-1], blames=root.blames)
    elif root.kind is Kind.STALL:
        doubt += " This is only a warning, and the wait may have ended."
    if root.kind in (Kind.TIMEOUT, Kind.STALL) and ", unfinished)" in root.message:
        doubt += " A late rank was in a call of its own, and may have waited for another."
    return Verdict(root, doubt.strip())


def _earlier_cause(finding: Finding, by_rank: dict[int | None, Finding]) -> Finding | None:
    """Returns the earlier finding that explains this one, if a blamed rank left any."""
    own, waits = (Kind.EXCEPTION, Kind.CRASH), (Kind.TIMEOUT, Kind.STALL)
    explains = {Kind.PEER: (*own, *_NAME_A_CAUSE, Kind.ABORTED, Kind.BLAMED), Kind.BOOTSTRAP: own}
    # A late rank was still alive, so only its own wait can explain a wait for it.
    kinds = waits if finding.kind in waits else explains.get(finding.kind, ())
    blamed = (by_rank.get(rank) for rank in finding.blames if rank != finding.rank)
    return next((other for other in blamed if other and other.kind in kinds), None)


def _pick_by_kind(
    failures: list[Finding], by_rank: dict[int | None, Finding], evidence: Evidence
) -> Verdict:
    """For errors that blame nobody: tries the kinds of evidence from strongest to weakest."""

    def of(*kinds: Kind) -> list[Finding]:
        return [failure for failure in failures if failure.kind in kinds]

    comm_errors, timeouts = of(*COMM_ERRORS), of(Kind.WAITED)
    fatal = of(*_FATAL)
    if any(f.rank is not None for f in of(Kind.EXCEPTION)):  # Torch tags the uncaught ones.
        fatal = [f for f in fatal if f.rank is not None or f.kind is not Kind.EXCEPTION]
    if own := of(Kind.HOST_DOWN) or fatal or of(Kind.OUT_OF_MEMORY) or of(Kind.BLAMED):
        return Verdict(own[0])
    if stalls := of(Kind.STALL):
        return _follow_blame(stalls, by_rank)
    if hang := explain_hang(evidence):
        return Verdict(hang, "This is inferred from who timed out, and in which call.")
    if not timeouts and (expired := of(Kind.EXPIRED)):
        return Verdict(expired[0])
    # What is printed after a timeout comes from the job's collapse.
    if (printed := of(Kind.PRINTED, Kind.WAITED)) and printed[0].kind is Kind.PRINTED:
        return Verdict(printed[0], "Nothing marks this as uncaught, so it may have been handled.")
    # A communication error with no rank may come from the very rank that seems to exit silently.
    if not timeouts and all(error.rank is not None for error in comm_errors):
        exited = [f for f in of(Kind.EXITED) if f.rank is not None]
        if ended := of(Kind.SIGNAL) or of(Kind.ABORTED) or (exited if len(exited) == 1 else []):
            return _from_exit(ended[0], evidence)
    if comm_errors:
        return _from_comm_errors(comm_errors, evidence)
    if not of(Kind.EXITED) and (cancelled := of(Kind.CANCELLED)):
        return Verdict(cancelled[0])
    if failures or any(finding.kind in SURVIVABLE for finding in evidence.findings):
        return Verdict(doubt="the input shows errors, but not what caused them")
    return Verdict(doubt="the log is empty" if evidence.empty else "")


def _from_exit(ended: Finding, evidence: Evidence) -> Verdict:
    """Judges by how a process ended, when its output is missing."""
    if ended.stack or any(finding.kind is Kind.LOGGED for finding in evidence.findings):
        return Verdict(ended, "The input does not say why.")
    if "SIGABRT" in ended.message:
        return Verdict(doubt="NCCL's watchdog also aborts the ranks that only waited for another")
    doubt = "The input does not say why, so it may have followed another host's rank."
    return Verdict(ended, doubt)


def _from_comm_errors(comm_errors: list[Finding], evidence: Evidence) -> Verdict:
    """Finds a library's own error, or the one host that the others lost."""
    first, reporters = comm_errors[0], {error.process.host for error in comm_errors}
    if first.kind is Kind.COMMUNICATION:
        logged = next((f for f in evidence.findings if f.kind is Kind.LOGGED), first)
        process = first.process if logged.process == Process() else logged.process
        stack = first.stack if first.rank == process.rank or process.rank is None else []
        cause = Finding(first.kind, logged.message, process, stack=stack)
        return Verdict(cause, "The fault may lie with a peer, or with the network.")
    lost = {evidence.hosts.get(f.peer, f.peer): f for f in reversed(comm_errors) if f.peer}
    remote = [host for host in lost if host not in reporters and not host.startswith("127.")]
    if len(remote) == 1 and first.kind is not Kind.WAITED:
        cause = Finding(Kind.LOST_CONNECTION, lost[remote[0]].message, Process(host=remote[0]))
        return Verdict(cause, "Read that host's own output: it may have followed another.")
    return Verdict(doubt="every error is a complaint about a peer, and none stands out")
