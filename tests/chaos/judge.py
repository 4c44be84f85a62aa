"""Compares what happened with the promise."""

import re
import signal

from .plan import INIT, LOSSES, PEER_TIMEOUT, SILENCES

SLACK = 3.0  # For a busy machine.
EXIT_SECONDS = 10
PROBE_SECONDS = 5  # For the hosts to find a network, before the monitor can watch.
STATUSES = {"kill": -signal.SIGKILL, "crash": -signal.SIGSEGV, "exception": 1}
QUOTES = {"crash": "SIGSEGV", "exception": "the dice said so"}
PAIRWISE = ("gather", "scatter", "all_to_all")
ERRORS = {"mismatch": "MismatchError", "abort": "AbortedError"}


def complaints(plan, evidence):
    trial = _Trial(plan, evidence)
    found = [f"leftover: {what}" for what in evidence.leftovers]
    for rank in range(plan.size):
        for check in (trial.ending, trial.first_error, trial.recovery):
            found += [f"rank {rank} {complaint}" for complaint in check(rank)]
    return found


class _Trial:
    def __init__(self, plan, evidence):
        self.plan, self.fault, self.evidence = plan, plan.fault, evidence
        self.strikes = [event for event in evidence.events if event["event"] == "fault"]
        self.struck = {event["rank"]: event["kind"] for event in self.strikes}

    def find(self, rank, name):
        events = self.evidence.events
        return next((e for e in events if (e["rank"], e["event"]) == (rank, name)), None)

    def culprits(self, rank):
        if self.fault.kind == "partition":
            far = self.plan.far
            return {other for other in range(self.plan.size) if (other in far) != (rank in far)}
        return set(self.struck)

    def time_to_notice(self):
        if self.fault.step == INIT:
            return self.plan.timeout + 2 + PROBE_SECONDS * bool(self.plan.far)
        return 1 + PEER_TIMEOUT * self.plan.has_silence

    def ending(self, rank):
        status = self.evidence.statuses.get(rank)
        if status is None:
            yield "hung"
        elif status != STATUSES.get(self.struck.get(rank), 0):
            yield f"ended with status {status}"
        elif left := self.find(rank, "exit"):
            before = max(e["time"] for e in self.evidence.events if e["rank"] == rank and e != left)
            if left["time"] - before > EXIT_SECONDS + SLACK:
                yield f"took {left['time'] - before:.1f} s to leave"

    def first_error(self, rank):
        error = self.find(rank, "error")
        if error is None:
            # A write after the data has left does the others no harm.
            is_write = self.plan.variant == "write"
            affected = [self.fault.rank] if is_write else self.members_in(self.fault.step)
            if self.fault.kind == "mismatch" and rank in affected:
                yield "missed the mismatch"
            return
        told = f"{error['kind']}{error['ranks']} in step {error['step']}: {error['message']}"
        if not self.strikes or error["time"] < self.strikes[0]["time"]:
            yield f"raised a false alarm: {told}"
            return
        woken = self.find(rank, "woken")
        if woken and error["time"] < woken["time"]:
            woken = None
        start = max((woken or self.find(None, "cut") or self.strikes[0])["time"], error["since"])
        if self.fault.kind == "mismatch":  # It shows only when the last member makes the call.
            events = self.evidence.events
            start = max([start] + [e["since"] for e in events if e.get("step") == self.fault.step])
        delay = error["time"] - start
        if delay > self.time_to_notice() + SLACK:
            yield f"was told after {delay:.1f} s: {told}"
        # One that wakes finds all the others gone, so it may name any.
        if not woken and not self.names_cause(rank, error) and not self.follows(rank, error):
            yield f"was misinformed: {told}"

    def kind_of(self, number):
        return self.plan.steps[number].kind if 0 <= number < len(self.plan.steps) else None

    def founds(self, error):
        return error["step"] == INIT or self.kind_of(error["step"]) == "new_group"

    def members_in(self, number):
        if 0 <= number < len(self.plan.steps):
            return self.plan.groups[self.plan.steps[number].group]
        return self.plan.groups[0]

    def names_cause(self, rank, error):
        culprits, named = self.culprits(rank), set(error["ranks"])
        if self.plan.variant == "write":
            return named == culprits and "modified in place" in error["message"]
        if self.fault.kind == "mismatch" and self.fault.rank in named:
            members = self.members_in(self.fault.step)
            if len(members) == 2 or self.plan.steps[self.fault.step].kind in PAIRWISE:
                culprits = set(members)  # Nobody can tell which end of a pair is wrong.
        if self.fault.kind == "partition" and self.plan.store == "file" and self.founds(error):
            culprits = set(range(self.plan.size))  # The other side's view arrives by the store.
        if not named or not named <= culprits or not _mentions(error["message"], named):
            return False
        if error["kind"] == "BootstrapError":
            return self.founds(error)
        is_outsider = rank not in self.members_in(self.fault.step)
        if self.fault.kind == "mismatch" and is_outsider and error["kind"] == "PeerError":
            return "MismatchError" in error["message"]  # Its peer left because of that.
        is_in_subgroup = self.kind_of(error["step"]) and self.plan.steps[error["step"]].group > 0
        if self.fault.kind == "abort" and is_in_subgroup and error["kind"] == "PeerError":
            return "aborted the group" in error["message"]  # Likewise.
        could_speak = named == {self.fault.rank} and self.fault.step != INIT
        quote = QUOTES.get(self.fault.kind, "") if could_speak else ""
        return error["kind"] == ERRORS.get(self.fault.kind, "PeerError") and (
            quote in error["message"]
        )

    def follows(self, rank, error):
        """A call that does not need the culprit may name those who gave up because of it."""
        number = error["step"]
        is_message = self.kind_of(number) == "ring"
        needs_culprit = self.culprits(rank) & set(self.members_in(number)) and not is_message
        # Resets prove nothing for seconds, and a rank that lost its store may leave before that.
        if self.fault.kind in LOSSES and needs_culprit and self.plan.variant != "resets":
            return False
        earlier = [self.find(other, "error") for other in set(error["ranks"]) - self.culprits(rank)]
        return (
            bool(earlier)
            and all(one and one["time"] < error["time"] for one in earlier)
            and _mentions(error["message"], self.culprits(rank))
        )

    def recovery(self, rank):
        if not self.plan.shrinks or self.struck.get(rank) in STATUSES:
            return
        lost = self.culprits(rank)
        survivors = [other for other in range(self.plan.size) if other not in lost]
        silent = lost if self.fault.kind in SILENCES and not self.plan.second else ()
        recovered, refused = self.find(rank, "recovered"), self.find(rank, "refused")
        if rank in lost or len(survivors) <= len(silent):
            if recovered or not refused or refused["kind"] != "PeerError":
                yield f"was not refused as it should be: {recovered or refused}"
        elif not recovered or recovered["members"] != survivors:
            yield f"did not recover as one of {survivors}: {recovered or refused}"
        else:
            delay = recovered["time"] - (self.find(None, "cut") or self.strikes[-1])["time"]
            if delay > self.time_to_notice() + 2 + 2 * SLACK:
                yield f"recovered after {delay:.1f} s"
        for event in self.evidence.events:
            if event["rank"] != rank or rank in lost:
                continue
            if event["event"] == "shrunk" and event["members"][event["new_rank"]] != rank:
                yield f"was numbered wrongly: {event}"
            if event["event"] == "later error" and not set(event["ranks"]) <= lost:
                yield f"was misinformed after the shrink: {event}"


def _mentions(message, ranks):
    lists = re.findall(r"ranks? (\d+(?:(?:, | and )\d+)*)", message)
    return bool(ranks & {int(number) for number in re.findall(r"\d+", " ".join(lists))})
