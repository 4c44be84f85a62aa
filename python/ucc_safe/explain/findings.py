"""The common form of what logs, reports and dumps say."""

import enum
from dataclasses import dataclass, field
from typing import NamedTuple


class Kind(enum.Enum):
    """What happened. The values are shown in lists of errors, and the names in JSON."""

    EXCEPTION = "an exception"
    CRASH = "a fatal signal"
    KILLED = "died of a signal"
    OUT_OF_MEMORY = "the kernel killed a process for lack of memory"
    HOST_DOWN = "a host went down"
    PEER = "PeerError"
    MISMATCH = "MismatchError"
    TIMEOUT = "CollectiveTimeoutError"
    BOOTSTRAP = "BootstrapError"
    ABORTED = "AbortedError"
    STALL = "waited long for a peer"
    BLAMED = "reported another rank's failure"
    LOST_CONNECTION = "lost the connection to a peer"
    WAITED = "timed out waiting for a peer"
    COMMUNICATION = "an error of the communication library"
    SIGNAL = "SIGABRT, or a signal that is not named"  # Often a watchdog's own abort.
    EXITED = "exited with an error"
    STOPPED = "stopped by the launcher"
    CANCELLED = "the job was stopped from outside"
    EXPIRED = "the scheduler ended the job"
    PRINTED = "a traceback that may have been handled"
    LOGGED = "an error in a library's log"
    UNCLEAR = "a line that looks like an error"
    HANDLED = "an error after which the job went on"


OUR_ERRORS = (Kind.PEER, Kind.MISMATCH, Kind.TIMEOUT, Kind.BOOTSTRAP, Kind.ABORTED, Kind.STALL)
# Other libraries' errors, which most often follow from a peer's failure.
COMM_ERRORS = (Kind.WAITED, Kind.LOST_CONNECTION, Kind.COMMUNICATION)
SURVIVABLE = (Kind.PRINTED, Kind.LOGGED, Kind.UNCLEAR, Kind.STALL)  # If the job goes on.


class Process(NamedTuple):
    """A process, as far as the input tells."""

    rank: int | None = None
    host: str | None = None
    pid: int | None = None
    task: int | None = None  # From srun or mpirun. Equals the rank, unless they run torchrun.
    local_rank: int | None = None


@dataclass(eq=False)
class Finding:
    """One thing that went wrong."""

    kind: Kind
    message: str = ""
    process: Process = field(default_factory=Process)
    blames: tuple[int, ...] = ()
    peer: str = ""  # The address at the other end of a lost connection.
    stack: list[str] = field(default_factory=list)  # One frame each, innermost last.
    calls: list[str] = field(default_factory=list)  # Oldest first.
    while_handling: str = ""  # The first exception of its chain.

    @property
    def rank(self) -> int | None:
        return self.process.rank


class Position(NamedTuple):
    """The call that a rank waits in, or else the last one that it made."""

    number: int
    waiting: bool
    call: str = ""


@dataclass
class Evidence:
    findings: list[Finding] = field(default_factory=list)  # Earliest first, as far as is known.
    positions: dict[str, dict[int, Position]] = field(default_factory=dict)  # By group and rank.
    ranks: set[int] = field(default_factory=set)  # Those whose output should be in the input.
    processes: dict[int, Process] = field(default_factory=dict)  # By rank.
    hosts: dict[str, str] = field(default_factory=dict)  # By address.
    notes: list[str] = field(default_factory=list)  # About the input itself.
    job: str | None = None  # Known only from reports.
    date: str | None = None  # Known only from reports.
    empty: bool = True  # There was no report, and no text in any log.
