"""What the ranks did, as far as their ledgers say.

Each rank numbers its collectives on each group, from 0. Calls with one sequence number are paired.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from itertools import islice
from typing import Literal, NamedTuple, Protocol

from hangproof.model.ending import Ending
from hangproof.model.frames import Frame, Stack, innermost_user_frame
from hangproof.model.operations import FORMING_OPS, P2P_OPS, STORE_WAIT, UNKNOWN, Group, Operation, Raised
from hangproof.model.paths import Path
from hangproof.model.replicas import Training
from hangproof.model.source import Sources

# The judge has this many of a group's latest collectives. Of older ones that matched, only a few are kept.
KEPT_CALLS = 5000
_KEPT_VISITS = 1000
_KEPT_PASSES = 4
_THREADS_IN_CALLS = 8
LONG_TIMEOUT = 60.0  # a job may rely on a shorter one, and catch it

Difference = Literal["operation", "root", "dtype", "size", "reduce op"]  # what stops two calls from matching


@dataclass(frozen=True)
class CallSite:
    """Where a call was made."""

    stack: Stack
    label: str = ""  # what the call carries, such as a metric's name
    origin: Stack = ()  # the user's code that caused it, where that is not on the stack
    # How many outer frames have not moved since the rank joined the job. They only say how it was started, which
    # differs where a parent process takes part in the work of its children.
    launch_depth: int = 0

    @property
    def after_launch(self) -> Stack:
        return self.stack[self.launch_depth :]

    @cached_property
    def identity(self) -> int:
        """The same for two sites that are one place in the program."""
        return hash((tuple(frame.identity for frame in self.after_launch), self.label))

    @cached_property
    def files(self) -> frozenset[str]:
        return frozenset(frame.file for frame in self.stack + self.origin)

    @cached_property
    def joins_the_job(self) -> bool:
        return any(
            frame.library == "torch" and frame.function == "init_process_group" for frame in self.stack
        )

    @cached_property
    def user_frame(self) -> Frame | None:
        return innermost_user_frame(self.origin) or innermost_user_frame(self.stack)


class State(IntEnum):
    CALLED = 0  # torch may yet reject it
    ACCEPTED = 1
    DONE = 2  # a wait for it returned
    FAILED = 3  # a wait for it raised
    DROPPED = 4  # its handle was freed and never waited for
    TIMED_OUT = 5  # a wait for it raised at a timeout that the job may rely on


@dataclass(slots=True, eq=False)
class Call:
    rank: int
    operation: Operation
    seq: int  # its sequence number in the group; for a send or a recv, the tag
    count: int  # elements, or UNKNOWN where ranks may differ
    site: CallSite
    thread: int = 0
    time: float = 0.0
    step: int = 0  # optimizer steps finished before it
    epoch: int = UNKNOWN
    forwards: int = 0  # DDP training forwards since the rank's previous call
    loaders: int = 0  # passes over a DataLoader that began since then
    handling: Raised | None = None  # the exception in flight, in an `except` or a `finally`
    state: State = State.ACCEPTED
    partner: Call | None = field(default=None, repr=False)  # the other end of a send or a recv
    number: int = 0  # its place in the rank's ledger
    held_at: int = 0  # of a queued call: the place from which the device's later work waits for it

    @property
    def op(self) -> str:
        return self.operation.op

    @property
    def group(self) -> Group:
        return self.operation.group

    @property
    def own_count(self) -> int:
        """This rank's share of a gather or a scatter, which is recorded whole."""
        parts = len(self.group.members) if self.op in ("all_gather", "reduce_scatter") else 0
        return self.count // parts if parts and self.count % parts == 0 else self.count

    @property
    def is_collective(self) -> bool:
        return self.operation.is_collective


class Calls(Protocol):
    """One rank's latest calls, oldest first: a deque, or what stands in for one in a PackedHistory."""

    @property
    def maxlen(self) -> int | None: ...
    def append(self, call: Call, /) -> None: ...
    def remove(self, call: Call, /) -> None: ...
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Call]: ...
    def __reversed__(self) -> Iterator[Call]: ...
    def __contains__(self, call: object, /) -> bool: ...
    def __getitem__(self, index: int, /) -> Call: ...


class Wait(NamedTuple):
    call: Call
    site: CallSite
    timeout: float  # seconds until it raises by itself
    other_threads: int = 0  # the rank's other threads and pending callbacks, whatever they are for
    since: float = 0.0  # by the rank's clock

    @property
    def is_blocking(self) -> bool:
        return self.timeout >= LONG_TIMEOUT


class Position(NamedTuple):
    """A place in one group's order of collectives."""

    group: Group
    seq: int


class MatchedPrefix(NamedTuple):
    """The calls of these members are known to match, below this sequence number."""

    members: list[int]
    seq: int


class Firing(NamedTuple):
    """An injected fault that acted on a rank."""

    rank: int
    number: int  # the fault's place in the job's list
    site: CallSite
    step: int
    epoch: int
    time: float

    @property
    def file(self) -> str:
        """The one that it failed to write or to read, if any."""
        return self.site.label


class Visit(NamedTuple):
    """One time that a rank passed a point."""

    nth: int
    number: int  # its place in the rank's ledger
    time: float


class Flag(NamedTuple):
    """A framework's flag that the job set, to stop training for instance."""

    site: CallSite  # labelled with the flag's name
    step: int
    number: int  # its place in the rank's ledger


class Placement(NamedTuple):
    call: Call  # one that connects a group
    device: str  # empty if it is not known


class ThreadStack(NamedTuple):
    stack: Stack
    # "main", "thread", or "child" for the main thread of a child process. The last two may follow "polling ".
    thread: str = "main"

    @property
    def kind(self) -> str:
        return self.thread.removeprefix("polling ")

    @property
    def is_polling(self) -> bool:
        """Whether it sleeps in a loop, as a heartbeat does."""
        return self.thread != self.kind


class ThreadCheck(NamedTuple):
    """What a look at a live rank showed."""

    records: int  # the length of its ledger at the time
    active: tuple[int, ...]  # the threads that could yet make a call, by number; -1 for those without one


@dataclass
class RankLog:
    """One rank's calls, and the state of its process."""

    rank: int
    calls: Calls = field(default_factory=lambda: deque[Call](maxlen=2 * KEPT_CALLS))
    waits: dict[int, Wait] = field(default_factory=dict)  # open ones, by thread
    failed_wait: Wait | None = None  # the latest, unless a later wait succeeded
    progress: int = 0  # grows with each call, wait and training-loop event
    moved_at: int = 0  # the number of the latest such record
    # Grows with training-loop events and the main thread's calls, but not with its waits on a store.
    advances: int = 0
    thread_calls: Counter[int] = field(default_factory=Counter)  # the same for each other thread
    thread_check: ThreadCheck | None = None
    collectives: int = 0
    forwards: int = 0  # since its last call
    loaders: int = 0
    formed: set[str] = field(default_factory=set)  # backends of the groups that it joined
    used: set[str] = field(default_factory=set)  # backends that it made calls on
    joined_from: Stack = ()  # the stack of its first `init_process_group`
    has_queued: bool = False  # one of those queues its calls
    failure: Raised | None = None  # what ended the user's code, SystemExit included
    chose_to_exit: bool = False  # that was a plain `sys.exit`, outside any signal handler
    exiting: bool = False
    exit_code: int | None = None
    gone: bool = False  # its process has ended, perhaps with a status that nobody saw
    signals: tuple[int, ...] = ()  # those of SIGINT, SIGTERM and SIGHUP that it handled
    stacks: list[ThreadStack] = field(default_factory=list)
    wrapped: bool = False  # its oldest records were overwritten before they were read
    gap: str = ""  # why its ledger cannot be relied on
    absent: bool = False  # there is no ledger: it has not started, or its node's folder is missing
    node: int | None = None
    host: str = ""  # the same for ranks that share a clock
    stopped_at: float = 0.0  # when its launcher told it to stop
    caught: deque[Raised] = field(default_factory=lambda: deque(maxlen=256))
    unwinding: Raised | None = None  # in flight while it waits for a thread, a queue or a process
    thread_failure: Raised | None = None  # the latest that ended one of its other threads
    flags: deque[Flag] = field(default_factory=lambda: deque(maxlen=64))
    # The sharded modules of its last forward passes, by the number of the pass. These are no collectives.
    modules: dict[int, list[Call]] = field(default_factory=dict)
    started_at_step: int | None = None  # where its latest Trainer began, by that one's own count
    path: Path = field(default_factory=Path)
    output_file: str = ""  # where a watched rank keeps the end of its output
    training: Training = field(default_factory=Training)
    early_calls: list[Call] = field(
        default_factory=list
    )  # those that were kept when older calls were dropped
    firings: list[Firing] = field(default_factory=list)
    paused: bool = False  # by a fault that will end
    points: dict[str, int] = field(default_factory=dict)  # how often it passed each place for a fault
    visits: dict[CallSite, list[Visit]] = field(default_factory=dict)  # the first of those, by site
    placements: deque[Placement] = field(default_factory=lambda: deque(maxlen=64))
    starting: Call | None = None  # its first queued collective, while its device is known to be in it
    destroyed: set[Group] = field(default_factory=set)  # NCCL groups that it has begun to destroy
    has_destroyed_default_group: bool = False
    was_rescued: bool = False  # from a deadlock in torch, as it freed a group
    aborted: set[Group] = field(default_factory=set)  # groups that it gave up on, without their backends
    ended_for: Ending | None = None  # why hangproof killed it, for its launcher to start it again
    was_killed_when_done: bool = False  # by a launcher that then reported success
    is_on_a_lost_node: bool = False  # its supervisor has gone silent, so its ledger may be stale
    aborted_at: float = 0.0  # when it was found dead of SIGABRT, by the clock of its calls

    def pass_point(self, site: CallSite, visit: Visit) -> None:
        self.points[site.label] = visit.nth
        if len(visits := self.visits.setdefault(site, [])) < _KEPT_VISITS:
            visits.append(visit)

    def run_module(self, call: Call) -> None:
        latest = max(self.modules, default=0)
        if not call.site.label:
            self.modules[latest + 1] = []
            self.modules.pop(latest + 1 - _KEPT_PASSES, None)
        elif latest and len(self.modules[latest]) < KEPT_CALLS:
            self.modules[latest].append(call)

    @property
    def known_calls(self) -> list[Call]:
        """Oldest first. There may be gaps between the early ones."""
        oldest = self.calls[0].number if self.calls else 0
        return [*(call for call in self.early_calls if call.number < oldest), *self.calls]

    @property
    def active_threads(self) -> tuple[int, ...] | None:
        """Those that could yet make a call. None if nobody has looked since the rank last moved."""
        check = self.thread_check
        return check.active if check and check.records >= self.moved_at else None

    def has_aborted(self, group: Group) -> bool:
        return bool(self.aborted) and group.without_backend() in self.aborted

    @property
    def entered_calls(self) -> list[Call]:
        """The queued calls that its host has not come back from. Each is the latest of its thread."""
        latest = islice(reversed(self.calls), _THREADS_IN_CALLS if self.has_queued and not self.gone else 0)
        return [call for call in latest if call.state == State.CALLED and call.group.queues]

    @property
    def running(self) -> bool:
        return not self.gone and not self.absent

    @property
    def vanished(self) -> bool:
        """It ended without starting to exit, and nobody saw its status. With a gap, its exit may be unrecorded."""
        return self.gone and self.exit_code is None and not self.exiting and not self.gap

    @property
    def died(self) -> bool:
        return bool(self.exit_code) or self.vanished

    @property
    def main_stack(self) -> Stack:
        return next((entry.stack for entry in self.stacks if entry.thread == "main"), ())


Route = tuple[Group, int, int, int]  # group, sender, receiver, tag
Paired = dict[int, MutableMapping[int, Call]]  # by sequence number, then by rank


@dataclass
class History:
    """One attempt of a job. Readers add to it; the judge only looks."""

    ranks: dict[int, RankLog]
    sources: Sources
    paired: dict[Group, Paired] = field(default_factory=dict)
    next_seq: dict[Group, dict[int, int]] = field(default_factory=dict)  # by rank
    matched: dict[Group, MatchedPrefix] = field(default_factory=dict)  # saves checking those calls again
    # As `paired`: the calls around each early sign of a divergence, which stay when their neighbours are dropped.
    early: dict[Group, Paired] = field(default_factory=dict)
    early_signs: set[object] = field(default_factory=set)  # those that have been kept, each only once
    early_swap: tuple[Call, Call] | None = None  # two calls that were paired out of order, and since dropped
    open_p2p: dict[Route, deque[Call]] = field(default_factory=dict)  # sends or recvs without a partner
    untracked_receivers: set[tuple[Group, int]] = field(default_factory=set)  # their recvs cannot be paired
    oversized: tuple[Call, Call] | None = None  # the first send that did not fit its recv
    aborted: set[Group] = field(default_factory=set)  # by any rank
    other_stacks: list[Stack] = field(default_factory=list)  # of the job's processes that are no ranks
    is_from_dumps: bool = False  # of Flight Recorder, which never have a rank's current stack

    @property
    def is_complete(self) -> bool:
        """Whether every ledger that there is can be relied on."""
        return not any(log.gap for log in self.ranks.values())

    @property
    def is_running(self) -> bool:
        return any(log.running for log in self.ranks.values())

    @property
    def backends(self) -> list[str]:
        """Those that calls were made on, or else those that groups were formed with."""
        used = {backend for log in self.ranks.values() for backend in log.used if backend}
        return sorted(used or {backend for log in self.ranks.values() for backend in log.formed})

    @property
    def absent_nodes(self) -> dict[int, int | None]:
        """The node of each absent rank, if that is known."""
        return {rank: self.ranks[rank].node for rank in self.absent}

    @property
    def absent(self) -> list[int]:
        return [rank for rank, log in self.ranks.items() if log.absent]

    def add(self, call: Call) -> None:
        self.adder(call.rank, call.operation)(call)

    def adder(self, rank: int, operation: Operation) -> Callable[[Call], None]:
        """`add`, for many calls of one operation. It is good until anything else changes the history."""
        log, op = self.ranks[rank], operation.op
        log.has_queued |= operation.group.queues
        append, counts = log.calls.append, op not in FORMING_OPS and op != STORE_WAIT

        def add_other(call: Call) -> None:
            append(call)
            log.collectives += counts
            if op in P2P_OPS:
                self._pair(call)

        if not operation.is_collective:
            return add_other
        paired, next_seq = (
            self.paired.setdefault(operation.group, {}),
            self.next_seq.setdefault(operation.group, {}),
        )

        def add_collective(call: Call) -> None:
            append(call)
            log.collectives += counts
            if (seq := call.seq) in paired:
                paired[seq][rank] = call
            else:
                paired[seq] = {rank: call}
            next_seq[rank] = seq + 1

        return add_collective

    def withdraw(self, call: Call) -> None:
        """Forget a call that torch rejected: it used no sequence number."""
        log = self.ranks[call.rank]
        call.state = State.FAILED
        if call in log.calls:
            log.calls.remove(call)
        log.collectives -= call.op not in FORMING_OPS
        if call.is_collective:
            self._unpair(call)
            self.next_seq[call.group][call.rank] = call.seq
        elif call in self.open_p2p.get(_route(call), ()):
            self.open_p2p[_route(call)].remove(call)

    def is_aborted(self, group: Group) -> bool:
        return bool(self.aborted) and group.without_backend() in self.aborted

    def calls_at(self, group: Group, seq: int) -> Mapping[int, Call]:
        return self.paired.get(group, {}).get(seq) or self.early.get(group, {}).get(seq, {})

    # The judge asks the next five of every rank. A PackedHistory answers them without making every call.

    def known_to_match(self, group: Group, members: Collection[int], start: int) -> Container[int]:
        """Some of the sequence numbers, from `start` on, at which all the members made one accepted call."""
        return ()

    def specimens_at(self, group: Group, seq: int) -> Mapping[int, Call]:
        """For each call in `paired`, one with its operation, count, site and forwards, accepted if that one is."""
        return self.paired[group].get(seq, {})

    def specimens_of(self, rank: int) -> Iterator[Call]:
        """A call with each operation and site that the rank's `calls` have."""
        return iter(self.ranks[rank].calls)

    def unfinished_calls(self, rank: int, starts: Mapping[Group, int]) -> Iterator[Call]:
        """A rank's collectives that no wait has ended. Those numbered below their group's start may be left out."""
        return unfinished(self.ranks[rank].calls)

    def split(self, rank: int, number: int) -> tuple[Calls, list[Call]]:
        """A rank's calls up to that place in its ledger, and those after it."""
        calls = self.ranks[rank].calls
        return deque(c for c in calls if c.number <= number), [c for c in calls if c.number > number]

    def yet_to_call(self, call: Call) -> set[int]:
        """The members that are known not to have reached this call's sequence number."""
        next_seq = self.next_seq.get(call.group, {})
        if len(next_seq) == len(call.group.members) and min(next_seq.values(), default=0) > call.seq:
            return set()  # the usual case, which each of a thousand ranks asks about
        seq = call.seq
        return set(self._with_ledgers([r for r in call.group.members if next_seq.get(r, 0) <= seq]))

    def present(self, group: Group) -> list[int]:
        """The members that have a ledger."""
        return self._with_ledgers(group.members)

    def open_waits(self) -> Iterator[Wait]:
        for log in self.ranks.values():
            if not log.gone:
                yield from log.waits.values()

    def _with_ledgers(self, ranks: Iterable[int]) -> list[int]:
        return [rank for rank in ranks if rank in self.ranks and not self.ranks[rank].absent]

    def _unpair(self, call: Call) -> None:
        self.paired[call.group].get(call.seq, {}).pop(call.rank, None)

    def _pair(self, call: Call) -> None:
        """Give a send its recv, or a recv its send."""
        if call.operation.peer == UNKNOWN:
            self.untracked_receivers.add((call.group, call.rank))
        route = _route(call)
        if not call.group.members or (call.group, route[2]) in self.untracked_receivers:
            return
        queue = self.open_p2p.setdefault(route, deque())
        if not queue or queue[0].op == call.op:
            queue.append(call)
            if max(len(queue), len(self.open_p2p)) > 2 * KEPT_CALLS:  # the other ends are not being recorded
                self.untracked_receivers.update((group, receiver) for group, _, receiver, _ in self.open_p2p)
                self.open_p2p.clear()
            return
        other = queue.popleft()
        if not queue:
            del self.open_p2p[route]
        call.partner, other.partner = other, call
        send, recv = (call, other) if call.op == "send" else (other, call)
        if send.count * send.operation.itemsize > recv.count * recv.operation.itemsize:
            self.oversized = self.oversized or (send, recv)


def unfinished(calls: Iterable[Call]) -> Iterator[Call]:
    accepted = State.ACCEPTED
    return (call for call in calls if call.state <= accepted and call.is_collective)


def _route(call: Call) -> Route:
    ends = (call.rank, call.operation.peer)
    sender, receiver = ends if call.op == "send" else ends[::-1]
    return (call.group, sender, receiver, call.seq)
