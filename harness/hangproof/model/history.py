"""What the ranks did, as far as their ledgers say."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from hangproof.model.frames import Frame, Stack, innermost_user_frame
from hangproof.model.operations import FORMING_OPS, MESSAGE_OPS, STORE_WAIT, UNKNOWN, Group, Operation, Raised
from hangproof.model.source import Sources

# The judge can trace a hang back this many collectives. Older ones that matched are dropped.
KEPT_CALLS = 5000
_KEPT_VISITS = 1000
LONG_TIMEOUT = 60.0


@dataclass(frozen=True)
class CallSite:
    stack: Stack
    label: str = ""  # what the call carries, such as a metric's name
    origin: Stack = ()  # the user's code that caused it, where that is not on the stack

    @cached_property
    def identity(self) -> int:
        return hash((tuple(frame.identity for frame in self.stack), self.label))

    @cached_property
    def user_files(self) -> frozenset[str]:
        return frozenset(frame.file for frame in self.stack + self.origin if not frame.library)

    @cached_property
    def user_frame(self) -> Frame | None:
        return innermost_user_frame(self.origin) or innermost_user_frame(self.stack)


class State(IntEnum):
    CALLED = 0
    ACCEPTED = 1
    DONE = 2  # a wait for it returned
    FAILED = 3  # a wait for it raised
    DROPPED = 4  # its handle was freed and never waited for


@dataclass(slots=True, eq=False)
class Call:
    rank: int
    operation: Operation
    index: int  # its slot in the group; for a message, the tag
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
    partner: Call | None = field(default=None, repr=False)  # the other end of a message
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
    def takes_slot(self) -> bool:
        return self.operation.takes_slot


class Wait(NamedTuple):
    call: Call
    site: CallSite
    timeout: float  # seconds until it raises by itself
    other_threads: int = 0  # threads of the rank that might still make a call

    @property
    def is_blocking(self) -> bool:
        """A job may rely on a shorter timeout, and catch it."""
        return self.timeout >= LONG_TIMEOUT


class Firing(NamedTuple):
    rank: int
    number: int  # the fault's place in the job's list
    site: CallSite
    step: int
    epoch: int


class Placement(NamedTuple):
    call: Call  # one that connects a group
    device: str  # empty if it is not known


class ThreadStack(NamedTuple):
    stack: Stack
    thread: str = "main"  # "main", "thread", or "child" for the main thread of a child process


@dataclass
class RankLog:
    rank: int
    calls: deque[Call] = field(default_factory=lambda: deque(maxlen=2 * KEPT_CALLS))
    waits: dict[int, Wait] = field(default_factory=dict)  # open ones, by thread
    failed_wait: Wait | None = None  # the latest, unless a later wait succeeded
    progress: int = 0  # grows with each call, wait and landmark
    collectives: int = 0
    forwards: int = 0  # since its last call
    loaders: int = 0
    formed: set[str] = field(default_factory=set)  # backends of the groups that it joined
    used: set[str] = field(default_factory=set)  # backends that it made calls on
    failure: Raised | None = None  # what ended the user's code, SystemExit included
    exiting: bool = False
    exit_code: int | None = None
    gone: bool = False  # its process has ended, perhaps with a status that nobody saw
    signals: tuple[int, ...] = ()  # those of SIGINT, SIGTERM and SIGHUP that it handled
    stacks: list[ThreadStack] = field(default_factory=list)
    wrapped: bool = False  # its oldest records were overwritten before they were read
    gap: str = ""  # why its ledger cannot be relied on
    absent: bool = False  # there is no ledger: it has not started, or its node's folder is missing
    node: int | None = None
    stopped_at: float = 0.0  # when its launcher told it to stop
    caught: deque[Raised] = field(default_factory=lambda: deque(maxlen=256))
    unwinding: Raised | None = None  # in flight while it waits for a thread, a queue or a process
    thread_failure: Raised | None = None  # the latest that ended one of its other threads
    stop_request: CallSite | None = None  # the user's line that asked a framework to stop training
    firings: list[Firing] = field(default_factory=list)
    paused: bool = False  # by a fault that will end
    points: dict[str, int] = field(default_factory=dict)  # how often it passed each place for a fault
    visits: dict[CallSite, list[int]] = field(default_factory=dict)  # the first of those numbers, by site
    placements: deque[Placement] = field(default_factory=lambda: deque(maxlen=64))
    starting: Call | None = None  # its first queued collective, while its device is known to be in it
    left: set[Group] = field(default_factory=set)  # queueing groups that it has begun to destroy
    aborted_at: float = 0.0  # when it was found dead of SIGABRT, by the clock of its calls

    def pass_point(self, site: CallSite, nth: int) -> None:
        self.points[site.label] = nth
        if len(visits := self.visits.setdefault(site, [])) < _KEPT_VISITS:
            visits.append(nth)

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


@dataclass
class History:
    ranks: dict[int, RankLog]
    sources: Sources
    slots: dict[Group, dict[int, dict[int, Call]]] = field(default_factory=dict)  # index, then rank
    made: dict[Group, dict[int, int]] = field(default_factory=dict)  # slots that each rank has taken
    unmatched: dict[Route, deque[Call]] = field(default_factory=dict)
    unpaired: set[tuple[Group, int]] = field(default_factory=set)  # receivers whose messages are not followed
    oversized: tuple[Call, Call] | None = None  # the first send that did not fit its recv
    bystanders: list[Stack] = field(default_factory=list)  # of the job's processes that are no ranks

    @property
    def absent(self) -> list[int]:
        return [rank for rank, log in self.ranks.items() if log.absent]

    def add(self, call: Call) -> None:
        self.adder(call.rank, call.operation)(call)

    def adder(self, rank: int, operation: Operation) -> Callable[[Call], None]:
        """`add`, for many calls of one operation. It is good until anything else changes the history."""
        log, op = self.ranks[rank], operation.op
        append, counts = log.calls.append, op not in FORMING_OPS and op != STORE_WAIT

        def add_apart(call: Call) -> None:
            append(call)
            log.collectives += counts
            if op in MESSAGE_OPS:
                self._pair(call)

        if not operation.takes_slot:
            return add_apart
        slots, made = self.slots.setdefault(operation.group, {}), self.made.setdefault(operation.group, {})

        def add_to_slot(call: Call) -> None:
            append(call)
            log.collectives += counts
            if (index := call.index) in slots:
                slots[index][rank] = call
            else:
                slots[index] = {rank: call}
            made[rank] = index + 1

        return add_to_slot

    def withdraw(self, call: Call) -> None:
        """Forget a call that torch rejected: it took no slot."""
        log = self.ranks[call.rank]
        call.state = State.FAILED
        if call in log.calls:
            log.calls.remove(call)
        log.collectives -= call.op not in FORMING_OPS
        if call.takes_slot:
            self.slots[call.group].get(call.index, {}).pop(call.rank, None)
            self.made[call.group][call.rank] = call.index
        elif call in self.unmatched.get(_route(call), ()):
            self.unmatched[_route(call)].remove(call)

    def slot(self, group: Group, index: int) -> dict[int, Call]:
        return self.slots.get(group, {}).get(index, {})

    def yet_to_call(self, call: Call) -> set[int]:
        """The members that are known not to have reached this call's slot."""
        made = self.made.get(call.group, {})
        if len(made) == len(call.group.members) and min(made.values(), default=0) > call.index:
            return set()  # the usual case, which each of a thousand ranks asks about
        return {rank for rank in self.present(call.group) if made.get(rank, 0) <= call.index}

    def present(self, group: Group) -> list[int]:
        return [rank for rank in group.members if rank in self.ranks and not self.ranks[rank].absent]

    def open_waits(self) -> Iterator[Wait]:
        for log in self.ranks.values():
            if not log.gone:
                yield from log.waits.values()

    def _pair(self, call: Call) -> None:
        if call.operation.peer == UNKNOWN:
            self.unpaired.add((call.group, call.rank))
        route = _route(call)
        if not call.group.members or (call.group, route[2]) in self.unpaired:
            return
        queue = self.unmatched.setdefault(route, deque())
        if not queue or queue[0].op == call.op:
            queue.append(call)
            if max(len(queue), len(self.unmatched)) > 2 * KEPT_CALLS:  # the other ends are not being recorded
                self.unpaired.update((group, receiver) for group, _, receiver, _ in self.unmatched)
                self.unmatched.clear()
            return
        other = queue.popleft()
        if not queue:
            del self.unmatched[route]
        call.partner, other.partner = other, call
        send, recv = (call, other) if call.op == "send" else (other, call)
        if send.count * send.operation.itemsize > recv.count * recv.operation.itemsize:
            self.oversized = self.oversized or (send, recv)


def _route(call: Call) -> Route:
    ends = (call.rank, call.operation.peer)
    sender, receiver = ends if call.op == "send" else ends[::-1]
    return (call.group, sender, receiver, call.index)
