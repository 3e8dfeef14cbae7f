"""Who waits for whom, by the calls that dumps list as unfinished.

Under NCCL a host runs ahead of its GPU, so a dump lists a queue of calls. The GPU is at the first of them.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from hangproof.model.history import Call, History, RankLog, State
from hangproof.model.operations import UNKNOWN, Group

_WITHOUT_A_ROOT = ("all_reduce", "all_gather", "reduce_scatter", "all_to_all", "barrier")


class Progress(NamedTuple):
    """What dumps show that a History has no place for."""

    is_aligned: bool  # whether the calls that share a sequence number are sure to have been paired
    passed_without_peers: Sequence[Call]  # calls that ended, although a peer's dump lacks them
    last_omitted: Mapping[
        int, int
    ]  # the number of a rank's latest finished call, if its dump leaves those out
    started: Collection[Call]  # unfinished calls that a GPU is known to have begun
    marks_late: bool  # whether a call is marked as finished only some time after it is
    groups: Collection[tuple[int, ...]]  # the members of each, whether or not a dump has a call on it


@dataclass(eq=False)
class Pending:
    """A collective or a message that some rank has not finished. Each member is in one of the four fields."""

    calls: dict[int, Call] = field(default_factory=dict)  # the unfinished parts
    finished: set[int] = field(default_factory=set)
    lacking: set[int] = field(default_factory=set)
    absent: set[int] = field(default_factory=set)

    @property
    def call(self) -> Call:
        return next(iter(self.calls.values()))


Node = int | Pending  # a rank waits in calls, and a call waits for ranks


class Waits:
    """The graph of a job's unfinished calls."""

    def __init__(self, history: History, progress: Progress) -> None:
        self.history, self.progress = history, progress
        self.queues = {rank: queue for rank, log in history.ranks.items() if (queue := _queue_of(log))}
        self.leading = {
            call for rank, queue in self.queues.items() for call in self._leading(history.ranks[rank], queue)
        }
        self.pending_of = {**self._collectives(), **self._messages()}
        self.pending = list(dict.fromkeys(self.pending_of.values()))
        # If nobody lacks a call, the dumps may be those of a correct job, taken just after its last calls.
        self.may_have_finished = progress.marks_late and not any(
            each.lacking or each.absent for each in self.pending
        )
        self.timed_groups = {call.group for call in progress.started}

    @cached_property
    def peer_sets(self) -> set[tuple[int, ...]]:
        """The members of each group, and each pair of ranks that exchange messages."""
        calls = (call for log in self.history.ranks.values() for call in log.calls if not call.is_collective)
        pairs = {(call.rank, call.operation.peer) for call in calls if call.operation.peer != UNKNOWN}
        return {*self.progress.groups, *(tuple(sorted(pair)) for pair in pairs)}

    def behind(self, pending: Pending) -> list[int]:
        """The ranks that have made the call, but whose GPUs are at an earlier one."""
        return [rank for rank, call in pending.calls.items() if call not in self.leading]

    def is_first(self, call: Call) -> bool:
        """Whether no unfinished call can stand in its way. The messages of a batch share their number."""
        return call.number == self.queues[call.rank][0].number or call in self.progress.started

    def awaited_by(self, node: Node, whole_queue: bool = False) -> list[Node]:
        if isinstance(node, Pending):
            return [*sorted(node.lacking), *self.behind(node)]
        calls = (call for call in self.queues.get(node, ()) if whole_queue or call in self.leading)
        return [self.pending_of[call] for call in calls if call in self.pending_of]

    def held_up_by(self, roots: Iterable[Node], whole_queue: bool = False) -> set[Node]:
        """The roots, and all that waits for them, directly or not. A root holds up its own calls too."""
        start = set(roots)
        start |= {pending for pending in self.pending if not start.isdisjoint(pending.calls)}
        return _reachable(start, self._waiting(whole_queue).__getitem__)

    def cycles(self, roots: Iterable[Node]) -> list[set[Node]]:
        """The sets of ranks and calls that wait for each other, and not for any of the roots."""
        found, explained, waiting = [], self.held_up_by(roots), self._waiting(whole_queue=False)
        for start in self.queues:
            while start not in explained:
                ahead, behind = _reachable({start}, self.awaited_by), _reachable({start}, waiting.__getitem__)
                if ahead <= behind and len(ahead) > 1:
                    found.append(ahead)
                explained |= behind
                start = min((node for node in ahead - explained if isinstance(node, int)), default=start)
        return found

    def _waiting(self, whole_queue: bool) -> defaultdict[Node, list[Node]]:
        """For each rank and call, what waits for it."""
        waiting: defaultdict[Node, list[Node]] = defaultdict(list)
        nodes: list[Node] = [*self.queues, *self.pending]
        for node in nodes:
            for awaited in self.awaited_by(node, whole_queue):
                waiting[awaited].append(node)
        return waiting

    def _leading(self, log: RankLog, queue: list[Call]) -> list[Call]:
        """The calls that a rank may be held up in: its first unfinished one, or those that later ones overtook."""
        last_done = next((c.number for c in reversed(log.calls) if c.state == State.DONE), -1)
        last_done = max(last_done, self.progress.last_omitted.get(log.rank, -1))
        first = next((call.number for call in queue if call.number > last_done), last_done)
        return [call for call in queue if call.number <= first or call in self.progress.started]

    def _collectives(self) -> dict[Call, Pending]:
        by_position: dict[tuple[Group, int], Pending] = {}
        for call in (call for queue in self.queues.values() for call in queue if call.is_collective):
            if (call.group, call.seq) not in by_position:
                by_position[call.group, call.seq] = Pending()
            by_position[call.group, call.seq].calls[call.rank] = call
        for (group, seq), pending in by_position.items():
            next_seq = self.history.next_seq[group]
            for rank in (rank for rank in group.members if rank not in pending.calls):
                if self.history.ranks[rank].absent:
                    pending.absent.add(rank)
                else:
                    (pending.lacking if next_seq.get(rank, 0) <= seq else pending.finished).add(rank)
        return {call: pending for pending in by_position.values() for call in pending.calls.values()}

    def _messages(self) -> dict[Call, Pending]:
        """Where a dump has wrapped, messages cannot be counted. Then the unfinished ones are paired in order."""
        ends: dict[tuple[Group, int, int, str], list[Call]] = {}
        for call in (call for queue in self.queues.values() for call in queue if not call.is_collective):
            if call.operation.peer != UNKNOWN:
                ends.setdefault((call.group, call.rank, call.operation.peer, call.op), []).append(call)
        found: dict[Call, Pending] = {}
        for (group, rank, peer, op), calls in ends.items():
            logs = self.history.ranks[rank], self.history.ranks[peer]
            theirs = ends.get((group, peer, rank, "recv" if op == "send" else "send"), [])
            for at, call in enumerate(calls):
                partner = call.partner
                if any(log.wrapped for log in logs):
                    partner = theirs[at] if at < len(theirs) else None
                pending = found[call] = (partner and found.get(partner)) or Pending()
                pending.calls[rank] = call
                if partner is None:
                    (pending.absent if logs[1].absent else pending.lacking).add(peer)
                elif partner.state == State.DONE:
                    pending.finished.add(peer)
        return found


def needs_every_member(call: Call) -> bool:
    """Whether no rank can finish it until all have begun it."""
    return call.op in _WITHOUT_A_ROOT and call.count != 0


def _queue_of(log: RankLog) -> list[Call]:
    """gloo marks a call that timed out as ended, so a wait in it counts too."""
    waited = [wait.call for wait in log.waits.values()]
    return [call for call in log.calls if call.state != State.DONE or call in waited]


def _reachable(start: set[Node], neighbours: Callable[[Node], Iterable[Node]]) -> set[Node]:
    seen, to_visit = set(start), list(start)
    while to_visit:
        new = set(neighbours(to_visit.pop())) - seen
        seen |= new
        to_visit += new
    return seen
