"""The common form of a failure, whether it was read from a report or a log."""

import enum
import re
from dataclasses import dataclass, field


class Kind(enum.Enum):
    """What happened. The values are shown in the list of errors that followed the cause."""

    # Reported by the rank itself.
    EXCEPTION = "an exception"
    CRASH = "a fatal signal"
    PRINTED = "a traceback that may have been handled"
    PEER = "PeerError"
    MISMATCH = "MismatchError"
    TIMEOUT = "CollectiveTimeoutError"
    BOOTSTRAP = "BootstrapError"
    ABORTED = "AbortedError"
    LOST_CONNECTION = "lost the connection to a peer"
    WAITED = "timed out waiting for a peer"
    # Reported by a launcher.
    KILLED = "died of a signal"
    EXITED = "exited with an error"
    STOPPED = "stopped by the launcher"
    CANCELLED = "the job was stopped from outside"


FROM_LAUNCHER = frozenset({Kind.KILLED, Kind.EXITED, Kind.STOPPED, Kind.CANCELLED})
OUR_ERRORS = {
    kind.value: kind
    for kind in (Kind.PEER, Kind.MISMATCH, Kind.TIMEOUT, Kind.BOOTSTRAP, Kind.ABORTED)
}


@dataclass(eq=False)
class Finding:
    """One thing that went wrong, on one rank if that is known."""

    kind: Kind
    message: str
    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    blames: tuple[int, ...] = ()
    stack: list[str] = field(default_factory=list)  # Innermost frame last.
    calls: list[str] = field(default_factory=list)  # Oldest first.
    while_handling: str = ""  # The exception before it in a chain.


@dataclass
class Evidence:
    findings: list[Finding] = field(default_factory=list)  # Earliest first, as far as is known.
    warnings: list[str] = field(default_factory=list)  # ucc_safe's own warnings.
    notes: list[str] = field(default_factory=list)  # About the input itself.


# Frameworks wrap errors in their own types, so we also match on the text.
_WORDINGS = [
    (Kind.PEER, re.compile(r" cannot finish: (ranks?|(the )?\w+ failed on rank) \d")),
    (Kind.MISMATCH, re.compile(r"ranks disagree on (call \d|a message)")),
    (Kind.TIMEOUT, re.compile(r" reached its timeout after \d")),
    (
        Kind.WAITED,
        re.compile(
            r"Timed out waiting \d+ms for|Watchdog caught collective operation timeout"
            r"|Received a dump signal|Observed flight recorder dump signal|watchdog got stuck"
            r"|(?i:DistStoreError: .*time(d )?out)|client socket has timed out"
        ),
    ),
    (
        Kind.LOST_CONNECTION,
        re.compile(
            r"gloo/.*(Connection (closed|reset|refused)|Broken pipe)|Connection closed by peer"
            r"|remote process exited|ncclRemoteError|NCCL communicator was aborted"
            r"|DistNetworkError: (?!The server socket)|RendezvousConnectionError"
        ),
    ),
]
_OUR_TYPE = re.compile(r"ucc_safe\.(?:\w+\.)?(\w+):")
_RANKS = re.compile(r"\branks? (\d{1,9}(?:(?:, | and )\d{1,9})*)\b")
_PAIR = re.compile(r"\brank (\d{1,9}) sends \d+ x \w+ to rank (\d{1,9})\b")
_PLACE = re.compile(r"\brank (\d{1,9}) \(([^\s,]+), pid (\d{1,10})\)")
_FAULTHANDLER_FRAME = re.compile(r' *File ".*", line \d+ in ')


def classify(message: str, otherwise: Kind) -> Kind:
    """Recognises our own errors, and those that Gloo and NCCL raise because of another rank."""
    first_line = message.partition("\n")[0]
    if (ours := _OUR_TYPE.match(first_line)) and ours[1] in OUR_ERRORS:
        return OUR_ERRORS[ours[1]]
    return next((kind for kind, wording in _WORDINGS if wording.search(first_line)), otherwise)


def blamed_ranks(kind: Kind, message: str) -> tuple[int, ...]:
    """Reads the ranks at fault from the text of one of our errors."""
    first_line, _, details = message.partition("\n")
    if kind is Kind.MISMATCH:  # The message lists the minority; the rest are "the other 3".
        pairs = [set(map(int, pair)) for pair in _PAIR.findall(details)]
        if pairs and (in_every_pair := set.intersection(*pairs)):
            return tuple(sorted(in_every_pair))
        lists = _RANKS.findall(details)
    elif kind in OUR_ERRORS.values():
        lists = _RANKS.findall(first_line)[:1]
    else:
        lists = []
    return tuple(sorted({int(rank) for ranks in lists for rank in re.findall(r"\d+", ranks)}))


def place_of(rank: int, message: str) -> tuple[str | None, int | None]:
    """Returns the host and pid that one of our messages gives for `rank`."""
    places = (place for place in _PLACE.finditer(message) if int(place[1]) == rank)
    return next(((place[2], int(place[3])) for place in places), (None, None))


def crashed_stack(lines: list[str]) -> list[str]:
    """Returns the crashed thread's frames, innermost last, from faulthandler's output."""
    start = next((i for i, line in enumerate(lines) if line.startswith("Current thread")), 0)
    frames: list[str] = []
    for line in lines[start:]:
        if _FAULTHANDLER_FRAME.match(line):
            frames.append(line)
        elif frames:
            break
    return frames[::-1]
