"""Every cause that the judge can name, with the evidence that it gives for it.

A cause is declared here and nowhere else. mypy then asks for its words in report/causes.py.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from hangproof.model import attached, logs
from hangproof.model.blockers import Blocker
from hangproof.model.choices import Slug
from hangproof.model.decisions import Decision
from hangproof.model.faults import Fault
from hangproof.model.history import Call, Difference, Firing, Flag
from hangproof.model.operations import Raised
from hangproof.model.signs import Sign

Ranks = tuple[int, ...]
RankNodes = Mapping[int, int | None]  # ranks, each with its node if that is known


class Cause(Slug):
    """Root causes. Each has a section in docs/causes.md."""

    EXTRA_COLLECTIVE = "extra-collective"
    SKIPPED_COLLECTIVE = "skipped-collective"
    UNEVEN_STEPS = "uneven-steps"
    DIFFERENT_COLLECTIVES = "different-collectives"
    REORDERED_COLLECTIVES = "reordered-collectives"
    ARGUMENT_MISMATCH = "argument-mismatch"
    HIDDEN_EXCEPTION = "hidden-exception"
    SHARED_GROUP = "shared-group"
    GROUP_MISMATCH = "group-mismatch"
    UNMATCHED_MESSAGE = "unmatched-message"
    PARAMETER_DRIFT = "parameter-drift"
    REPEATED_DATA = "repeated-data"
    UNSYNCED_METRIC = "unsynced-metric"
    STALLED_RANK = "stalled-rank"
    STALLED_COLLECTIVE = "stalled-collective"
    RENDEZVOUS = "rendezvous"
    STORE_WAIT = "store-wait"
    BLOCKED_EXIT = "blocked-exit"
    EXCEPTION = "exception"
    KILLED = "killed"
    EXIT_STATUS = "exit-status"
    SHARED_DEVICE = "shared-device"
    DISCONNECTED = "disconnected"
    TIME_LIMIT = "time-limit"
    SIGNAL = "signal"
    NO_PROCESS_GROUP = "no-process-group"
    WRONG_BACKEND = "wrong-backend"
    MISSING_RECORD = "missing-record"
    FAULT_NOT_FIRED = "fault-not-fired"


# Ranks that made different calls.

DivergenceCause = Literal[
    Cause.EXTRA_COLLECTIVE,
    Cause.SKIPPED_COLLECTIVE,
    Cause.UNEVEN_STEPS,
    Cause.DIFFERENT_COLLECTIVES,
    Cause.REORDERED_COLLECTIVES,
    Cause.ARGUMENT_MISMATCH,
    Cause.HIDDEN_EXCEPTION,
    Cause.SHARED_GROUP,
    Cause.GROUP_MISMATCH,
]


class FrameworkCall(Protocol):
    """What frameworks/ knows of a call that makes a collective without looking like one."""

    @property
    def name(self) -> str: ...
    @property
    def explanation(self) -> str: ...
    @property
    def fix(self) -> str: ...
    @property
    def fix_if_unexplained(self) -> str: ...
    @property
    def fix_if_skipped(self) -> str: ...


class Waiters(NamedTuple):
    """Ranks that wait, and the call that the first of them waits in."""

    ranks: Ranks
    call: Call
    behind: Ranks = ()  # further ranks that wait, but only for other waiting ranks


@dataclass(frozen=True)
class Diverged:
    """`callers` made `call`, where `others` made `other_call` or none."""

    cause: DivergenceCause
    callers: Ranks
    call: Call
    others: Ranks
    other_call: Call | None
    difference: Difference | None  # between the two calls
    inside: FrameworkCall | None
    raised: Raised | None  # in flight on `callers`, or caught by `caught_by`
    caught_by: Ranks
    flag: Flag | None  # one of a framework's, which only the culprits set
    decision: Decision | None
    culprits: Ranks
    started_at: tuple[int | None, int | None]  # the steps at which the two sets' Trainers began
    is_a_retry: bool = False  # `caught_by` made the call again, and did not skip it

    @property
    def resumed_apart(self) -> bool:
        return None not in self.started_at and self.started_at[0] != self.started_at[1]


@dataclass(frozen=True)
class OversizedSend:
    cause = Cause.ARGUMENT_MISMATCH
    send: Call
    recv: Call


@dataclass(frozen=True)
class UnansweredP2P:
    cause = Cause.UNMATCHED_MESSAGE
    call: Call
    peer_exited: bool  # or else its dump only ends there


@dataclass(frozen=True)
class P2PCycle:
    cause = Cause.UNMATCHED_MESSAGE
    calls: tuple[Call, ...]


@dataclass(frozen=True)
class DroppedHandle:
    cause = Cause.UNMATCHED_MESSAGE
    call: Call


@dataclass(frozen=True)
class QueuedBehindP2P:
    cause = Cause.UNMATCHED_MESSAGE
    collective: Call
    p2p: Call


@dataclass(frozen=True)
class MixedBatch:
    """One end of a message is in a batch, and the other is not."""

    cause = Cause.UNMATCHED_MESSAGE
    batched: Call
    plain: Call


@dataclass(frozen=True)
class FirstBatch:
    """A batch is the first call on its group, and so needs these members too."""

    cause = Cause.UNMATCHED_MESSAGE
    call: Call
    lacking: Ranks


# Ranks whose calls match, and whose checksums show trouble. `step` is the optimizer steps finished by then.


@dataclass(frozen=True)
class Drifted:
    cause = Cause.PARAMETER_DRIFT
    parameter: str
    sets: tuple[Ranks, ...]  # the ranks that have each value
    step: int
    equal_at: int | None  # the last step after which it was seen to be equal
    sign: Sign | None  # that explains it


@dataclass(frozen=True)
class RepeatedData:
    cause = Cause.REPEATED_DATA
    ranks: Ranks
    step: int
    shared: int  # batches if they came in the same order, and else samples
    compared: int
    is_same_order: bool


@dataclass(frozen=True)
class UnsyncedMetric:
    cause = Cause.UNSYNCED_METRIC
    name: str
    callback: str
    sets: tuple[Ranks, ...]
    step: int


# Ranks that stand still. `seconds` is the limit that ran out.

HoldUpCause = Literal[Cause.STALLED_RANK, Cause.STORE_WAIT, Cause.BLOCKED_EXIT]


@dataclass(frozen=True)
class HeldUp:
    """Ranks that are stuck outside any collective."""

    cause: HoldUpCause
    ranks: Ranks
    seconds: float | None  # None if a peer gave up before the stall limit
    waiters: Waiters | None
    blocker: Blocker | None = None
    is_spinning: bool = False  # as a host does while it waits for its device


@dataclass(frozen=True)
class HeldUpByException:
    cause = Cause.HIDDEN_EXCEPTION
    rank: int
    raised: Raised
    ended_a_thread: bool  # or else a `finally` or a `with` holds it up on its way out
    waiters: Waiters | None


@dataclass(frozen=True)
class CommandStalled:
    cause = Cause.STALLED_RANK
    seconds: float


@dataclass(frozen=True)
class CollectiveStalled:
    cause = Cause.STALLED_COLLECTIVE
    waiters: Waiters
    seconds: float


@dataclass(frozen=True)
class FirstCollectiveStalled:
    cause: Literal[Cause.STALLED_COLLECTIVE, Cause.TIME_LIMIT]
    waiters: Waiters
    seconds: float


@dataclass(frozen=True)
class WatchdogTimeout:
    cause = Cause.STALLED_COLLECTIVE
    call: Call


@dataclass(frozen=True)
class RendezvousStalled:
    cause = Cause.RENDEZVOUS
    addresses: Mapping[int, str]  # where each waiting rank looks for the others
    seconds: float
    is_connecting: bool  # init_process_group itself has returned
    missing: RankNodes


@dataclass(frozen=True)
class TimeLimit:
    cause = Cause.TIME_LIMIT
    seconds: float
    waiters: Waiters | None
    late: Ranks


@dataclass(frozen=True)
class KeptWaiting:
    """Ranks wait long for others, which are not idle."""

    cause = Cause.STALLED_RANK
    seconds: float
    waiters: Waiters | None  # None if the wait has just ended
    late: Ranks  # empty if they wait for each other


# Ranks that failed or were stopped.


@dataclass(frozen=True)
class NodeLost:
    cause = Cause.KILLED
    ranks: RankNodes
    is_disconnected: bool  # its peers saw their connections close
    waiters: Waiters | None


@dataclass(frozen=True)
class UncaughtException:
    cause = Cause.EXCEPTION
    ranks: Ranks
    raised: Raised


@dataclass(frozen=True)
class Killed:
    cause = Cause.KILLED
    ranks: Ranks | None  # None for the watched command
    signal: int  # 0 if nobody saw which
    may_be_out_of_memory: bool = False


@dataclass(frozen=True)
class ExitedWithStatus:
    cause = Cause.EXIT_STATUS
    ranks: Ranks | None  # None for the watched command
    status: int


@dataclass(frozen=True)
class Signalled:
    cause = Cause.SIGNAL
    ranks: Ranks | None  # those that handled it and exited; None if hangproof got it
    signal: int


@dataclass(frozen=True)
class SharedDevice:
    cause = Cause.SHARED_DEVICE
    ranks: Ranks


# Injected faults.


class Injection(NamedTuple):
    """One fault, and where it fired."""

    fault: Fault
    firings: tuple[Firing, ...]
    missed: Missed | None = None  # why it never fired


class Missed(NamedTuple):
    lacking: Literal["attempts", "ranks", "record", "points", "data"]
    found: int = 0  # how many attempts, ranks or points the job had
    rank: int = 0
    other_points: tuple[str, ...] = ()  # of the same kind, which that rank did pass


@dataclass(frozen=True)
class BrokenByFault:
    cause: Cause
    ranks: Ranks
    firing: Firing


@dataclass(frozen=True)
class FaultNeverFired:
    cause = Cause.FAULT_NOT_FIRED
    fault: Fault
    missed: Missed


# Flight Recorder dumps, which show less than a run does.


@dataclass(frozen=True)
class NeverReached:
    cause = Cause.STALLED_RANK
    late: Ranks
    waiters: Waiters


@dataclass(frozen=True)
class DumpsAgreeOnWait:
    """No rank that has a dump lacks the call that they wait in."""

    cause: Literal[Cause.MISSING_RECORD, Cause.STALLED_COLLECTIVE]
    waiters: Waiters
    missing: Ranks


@dataclass(frozen=True)
class DumpsAgree:
    cause = Cause.MISSING_RECORD
    ranks: Ranks
    collectives: int
    missing: Ranks


# Jobs that ran without hangproof. `is_observed` says that no rule had to choose the culprits.


@dataclass(frozen=True)
class InLog:
    cause: Cause
    found: logs.Found
    is_observed: bool


@dataclass(frozen=True)
class OnStacks:
    cause: Cause
    found: attached.Found
    is_observed: bool


# Runs that show nothing wrong.


@dataclass(frozen=True)
class NoEnding:
    cause = Cause.MISSING_RECORD


@dataclass(frozen=True)
class RecordLost:
    cause = Cause.MISSING_RECORD


@dataclass(frozen=True)
class OwnFailure:
    cause = Cause.MISSING_RECORD
    error: str


@dataclass(frozen=True)
class IncompleteLedgers:
    cause = Cause.MISSING_RECORD
    ranks: Ranks


@dataclass(frozen=True)
class UnreadableLedgers:
    cause = Cause.MISSING_RECORD
    count: int


@dataclass(frozen=True)
class UnrecordedRanks:
    cause = Cause.MISSING_RECORD
    missing: RankNodes
    waiters: Waiters | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class NoProcessGroup:
    cause = Cause.NO_PROCESS_GROUP
    ranks: Ranks  # those that formed none; empty if no rank started


@dataclass(frozen=True)
class GroupsOfOne:
    cause = Cause.NO_PROCESS_GROUP


@dataclass(frozen=True)
class WrongBackend:
    cause = Cause.WRONG_BACKEND
    wanted: str
    used: tuple[str, ...]


@dataclass(frozen=True)
class Passed:
    cause = None
    world_size: int
    backends: tuple[str, ...]
    collectives: int


Evidence = (
    Diverged | OversizedSend | UnansweredP2P | P2PCycle | DroppedHandle | QueuedBehindP2P
    | MixedBatch | FirstBatch | Drifted | RepeatedData | UnsyncedMetric
    | HeldUp | HeldUpByException | CommandStalled | CollectiveStalled | FirstCollectiveStalled
    | WatchdogTimeout | RendezvousStalled | TimeLimit | KeptWaiting
    | NodeLost | UncaughtException | Killed | ExitedWithStatus | Signalled | SharedDevice
    | BrokenByFault | FaultNeverFired
    | NeverReached | DumpsAgreeOnWait | DumpsAgree | InLog | OnStacks
    | NoEnding | RecordLost | OwnFailure | IncompleteLedgers | UnreadableLedgers | UnrecordedRanks
    | NoProcessGroup | GroupsOfOne | WrongBackend | Passed
)  # fmt: skip
