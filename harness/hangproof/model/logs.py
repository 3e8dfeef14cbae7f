"""What a job's log says, and what the judge finds in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hangproof.model.frames import Stack
from hangproof.model.operations import Raised

Ranks = tuple[int, ...]
Basis = Literal["counters", "named", "silence", "watchdog", "gone"]  # for saying that a rank never arrived
DEFAULT_GROUP = "0"
RENDEZVOUS = "torchrun's rendezvous"
STARTING = ("init_process_group", RENDEZVOUS)


class Quote(NamedTuple):
    """A line of a log."""

    file: str
    line: int
    text: str

    def precedes(self, other: Quote) -> bool:
        """Lines of different files have no order."""
        return self.file == other.file and self.line < other.line


@dataclass(frozen=True, slots=True, kw_only=True)
class Message:
    """Something that the log says of one process."""

    quote: Quote
    rank: int | None = None  # in the whole job; None if the log does not say
    group: str = ""  # the process group's name; empty if the log does not say
    group_rank: int | None = None  # the rank within that group, which is what torch's messages print


@dataclass(frozen=True, slots=True, kw_only=True)
class Wait(Message):
    """A rank was in a call that did not finish. All but `ending` may be unknown."""

    ending: Literal["timeout", "lost peer", "mismatch", "error", "none"]
    op: str = ""
    seq: int | None = None  # as torch prints it
    size: str = ""  # only of a call whose size must be the same on every rank
    group_size: int = 0
    backend: str = ""
    stack: Stack = ()

    @property
    def is_p2p(self) -> bool:
        """NCCL counts sends and recvs apart from collectives. Only its stack tells which a COALESCED call is."""
        names = (
            [frame.function for frame in self.stack if frame.library] if self.op == "COALESCED" else [self.op]
        )
        return not names or any(word in name.lower() for name in names for word in ("send", "recv"))

    @property
    def is_forming(self) -> bool:
        return self.op in (*STARTING, "new_group")


@dataclass(frozen=True, slots=True, kw_only=True)
class Counters(Message):
    """The sequence numbers of the last calls that a rank queued and finished on a group."""

    enqueued: int
    completed: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Absence(Message):
    """torch itself says that this rank did not come."""


@dataclass(frozen=True, slots=True, kw_only=True)
class StuckWatchdog(Message):
    """The heartbeat monitor found that a rank's watchdog had stopped."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Failure(Message):
    """An exception that is not about a peer."""

    raised: Raised
    is_fatal: bool = False  # or else the job may have caught it, and only printed it
    then_waited: bool = False  # in a collective, on its way out
    lines_after: int = 0  # of the job's ordinary output, up to the next failure or the end


@dataclass(frozen=True, slots=True, kw_only=True)
class Exit(Message):
    """How a process ended, as a rule in its launcher's words."""

    status: int  # minus the number of a signal
    local_rank: int | None = None
    pid: int = 0
    was_stopped: bool = False  # by its launcher or the scheduler
    is_root_cause: bool = False  # so torchrun says
    stack: Stack = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class End(Message):
    """A launcher or a shell reports that the job has failed."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Stop(Message):
    """The whole job was ended from outside."""

    is_time_limit: bool = False


@dataclass(frozen=True, slots=True, kw_only=True)
class Stacks(Message):
    """Where a process was, by py-spy, faulthandler or a KeyboardInterrupt."""

    threads: tuple[Stack, ...]  # the main thread first
    pid: int = 0


@dataclass(frozen=True, slots=True, kw_only=True)
class Gap(Message):
    """A sign that lines are missing. With one, a rank's silence means nothing."""

    kind: Literal["start", "middle", "end", "folded", "skimmed"]


@dataclass(frozen=True)
class JobLog:
    """The messages of one attempt of a job, from all its files, in their order."""

    world_size: int  # at least
    is_size_known: bool
    waits: tuple[Wait, ...]  # each rank's earliest on each group
    messages: tuple[Message, ...]  # all the others
    last_lines: Mapping[int, Quote]  # of ordinary output that says whose it is
    covered: frozenset[int]  # the ranks whose errors would be in these files
    has_output_of_ranks: bool  # before the failure, and not only the launcher's
    lines: int


# What the judge finds.


class Cited(NamedTuple):
    ranks: Ranks  # those that it speaks for: others may have a line like it
    quote: Quote


class Waiting(NamedTuple):
    """Ranks that wait in the same call, and the wait of the first of them."""

    ranks: Ranks
    wait: Wait


class NeverArrived(NamedTuple):
    late: Ranks
    basis: Basis
    waiting: tuple[Waiting, ...]
    has_line: bool  # of the late ranks' own
    cited: tuple[Cited, ...]


class DifferentCalls(NamedTuple):
    waiting: tuple[Waiting, ...]  # the culprits first
    culprits: Ranks
    idle: Ranks  # those that made no call there
    cited: tuple[Cited, ...]


class FailedFirst(NamedTuple):
    ranks: Ranks
    raised: Raised
    is_hidden: bool  # it did not end the rank
    waiting: tuple[Waiting, ...]
    cited: tuple[Cited, ...]


class Died(NamedTuple):
    ranks: Ranks
    exit: Exit
    is_first: bool  # or else it may only have followed another rank
    cited: tuple[Cited, ...]


class NoCulprit(NamedTuple):
    waiting: tuple[Waiting, ...]
    unseen: Ranks  # those that report no wait
    stuck_watchdogs: Ranks
    cited: tuple[Cited, ...]


class OddStack(NamedTuple):
    """Pasted stacks, most of which do not say whose they are."""

    processes: int
    culprits: Ranks  # those of the odd ones that do say
    odd: int  # how many are not where most are
    cited: tuple[Cited, ...]


class Stopped(NamedTuple):
    is_time_limit: bool
    cited: tuple[Cited, ...]


class NoFailure(NamedTuple):
    lines: int
    cited: tuple[Cited, ...] = ()  # a launcher's word that there was one all the same


class UnknownSize(NamedTuple):
    at_least: int


class Restarted(NamedTuple):
    failed_attempts: int


class InnocentRootCause(NamedTuple):
    rank: int


class PrintedException(NamedTuple):
    failure: Failure


class StacksAt(NamedTuple):
    cited: tuple[Cited, ...]


class Unread(NamedTuple):
    problem: str


Found = NeverArrived | DifferentCalls | FailedFirst | Died | NoCulprit | OddStack | Stopped | NoFailure
Note = Gap | UnknownSize | Restarted | InnocentRootCause | PrintedException | StacksAt | Unread
