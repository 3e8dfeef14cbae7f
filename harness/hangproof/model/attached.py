"""What the stacks of a job without a ledger show, and what the judge finds in them."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Literal, NamedTuple

from hangproof.model.blockers import Blocker
from hangproof.model.frames import Frame, Stack
from hangproof.model.operations import Raised

Ranks = tuple[int, ...]
Value = int | float | bool | None
# Why a rank gave no Flight Recorder dump.
NoDumpReason = Literal[
    "job is working", "not blocked", "GIL is held", "no answer", "recorder is off", "failed"
]


# What `attach` sees.


class ThreadSample(NamedTuple):
    """One thread, over the time for which it was watched. The stack is the last that was seen."""

    stack: Stack
    kind: str = "main"  # or "thread", or "child" for a child process as a whole
    has_moved: bool = False  # its lines or its local values changed
    cpu: float = 0.0  # as a share of a core
    wakeups: int = 0
    moves_data: bool = False  # it read or wrote more than a log's lines
    blocked_in: str = "other"  # the kind of system call: "sleep", "lock", "timed lock", "child" or "other"
    wakes_in: float | None = None  # the seconds left of a sleep or a timed lock
    holds_gil: bool = False

    @property
    def has_run(self) -> bool:
        return bool(self.has_moved or self.wakeups or self.cpu)


class Local(NamedTuple):
    """A variable of one of the main thread's frames."""

    depth: int
    name: str
    value: Value


class RankSample(NamedTuple):
    rank: int
    threads: tuple[ThreadSample, ...]  # the main one first
    native_cpu: float = 0.0  # of the threads that run no Python, such as gloo's and OpenMP's
    has_gpu: bool = False
    is_stopped: bool = False  # by a signal or a debugger
    values: tuple[Local, ...] = ()
    handling: Raised | None = None  # in flight on the main thread. Only `--inject` sees it
    groups: tuple[tuple[str, Ranks], ...] = ()  # each with its members. Only `--inject` sees these too
    times_out_in: float | None = None  # the seconds until a wait of gloo's gives up
    backends: str = ""  # those whose threads it has, separated by spaces
    pid: int = 0
    host: str = ""
    cwd: str = ""

    @property
    def main(self) -> ThreadSample:
        return self.threads[0]


class Snapshot(NamedTuple):
    """What `attach` saw of a job: on one node, or on several together."""

    ranks: Mapping[int, RankSample]
    world_size: int
    job: Mapping[str, str]  # what tells it from other jobs
    exited: Ranks = ()
    time: float = 0.0
    seconds: float = 0.0  # for which it was watched
    is_injected: bool = False
    no_dumps: tuple[NotInjected, ...] = ()
    is_numbered_by_start: bool = False
    edited: tuple[str, ...] = ()  # the user's files that have changed since the job started


# What the judge finds.


class Doing(Enum):
    COLLECTIVE = auto()  # any wait for other ranks, also a send, or the forming of a group
    DEVICE = auto()  # it stays on one line in a process that uses a GPU
    STORE = auto()
    BLOCKED = auto()  # on something of its own host: a lock, a queue, a file, a child
    POLLING = auto()
    SLEEPING = auto()
    TIMING_OUT = auto()  # in a call that is about to raise, inside a `try`
    STOPPED = auto()
    EXITING = auto()
    EXITED = auto()
    WORKING = auto()
    UNKNOWN = auto()


class State(NamedTuple):
    """What a rank is doing."""

    doing: Doing
    stack: Stack = ()
    op: str = ""  # the function of torch.distributed that it is in, or "backward" or "wait", if that is known
    queued: Frame | None = (
        None  # a collective before its line that only some ranks make. Its GPU may be in that
    )


class Alike(NamedTuple):
    """Ranks that do the same thing in the same place."""

    ranks: Ranks
    state: State


class Working(NamedTuple):
    """The first set of ranks works, or sleeps and will wake by itself."""

    sets: tuple[Alike, ...]
    wakes_in: float | None = None


class HeldUp(NamedTuple):
    """The first set of ranks stands still outside any collective."""

    sets: tuple[Alike, ...]
    blocker: Blocker | None = None


class Apart(NamedTuple):
    """The ranks wait in different calls, or for ranks that have left."""

    sets: tuple[Alike, ...]
    condition: Frame | None = None  # on the rank, around the first set's call


class Together(NamedTuple):
    """All the ranks that were seen wait in one place."""

    sets: tuple[Alike, ...]
    unseen: Ranks = ()


class CannotTell(NamedTuple):
    """The stacks are those of a hang, and also of a job that is only slow."""

    sets: tuple[Alike, ...]


Found = Working | HeldUp | Apart | Together | CannotTell


# Notes.


class Watched(NamedTuple):
    seconds: float


class Unseen(NamedTuple):
    ranks: Ranks


class Differs(NamedTuple):
    name: str
    frame: Frame
    values: Mapping[int, Value]


class NotInjected(NamedTuple):
    ranks: Ranks
    reason: NoDumpReason
    error: str = ""


class MayInject(NamedTuple):
    """Flight Recorder might say more than the stacks do."""


class NumberedByStart(NamedTuple):
    """Nothing gave the ranks' numbers."""


class TakenApart(NamedTuple):
    """The nodes were looked at at different times."""

    seconds: float


Note = Watched | Unseen | Differs | NotInjected | MayInject | NumberedByStart | TakenApart
