"""Follow the waits in a job's dumps to each thing that holds ranks up, and is not itself held up."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from hangproof.judge.dump_waits import Node, Pending, Waits, needs_every_member
from hangproof.model.history import Call
from hangproof.model.notes import Standstill

_MOST_COMPARED = 8


class Late(NamedTuple):
    """Ranks that others wait for in one call, and that wait for nobody."""

    ranks: tuple[int, ...]
    pending: Pending
    standstill: Standstill | None  # None if their hosts have not made the call


class Unfinished(NamedTuple):
    """A call that every rank with a dump has got to."""

    pending: Pending


class Cycle(NamedTuple):
    """Ranks that wait for each other, each in its call."""

    calls: tuple[Call, ...]


Root = Late | Unfinished | Cycle


def roots(waits: Waits, mismatched: Collection[int] = ()) -> list[Root]:
    """`mismatched` has the members of groups whose calls do not match. They are accounted for."""
    # Where a rank got past a call that a peer lacks, its dump does not show what it waits in.
    exempt = {*mismatched, *(call.rank for call in waits.progress.passed_without_peers)}
    stopped = {rank: how for rank in waits.queues if (how := _standstill(waits, rank, exempt))}
    idle = {rank for pending in waits.pending for rank in pending.lacking} - waits.queues.keys()
    late = _late(waits, {**dict.fromkeys(idle - exempt), **({} if waits.may_have_finished else stopped)})
    named: set[Node] = {*mismatched, *(rank for each in late for rank in each.ranks)}
    ends = [pending for pending in waits.pending if not waits.awaited_by(pending)]
    accounted = {*named, *stopped}
    stuck = [
        pending
        for pending in ends
        if accounted.isdisjoint(pending.calls) and (not pending.finished or _holds_others_up(waits, pending))
    ]
    unfinished = [pending for pending in stuck if all(map(waits.is_first, pending.calls.values()))]

    # An unfinished call may be asynchronous, and its rank held up in a later one. So that is the likelier story.
    held = waits.held_up_by(named, whole_queue=True)
    cycles = [cycle for cycle in waits.cycles([*idle, *stopped, *named, *ends]) if held.isdisjoint(cycle)]
    held = waits.held_up_by([*named, *(node for cycle in cycles for node in cycle)], whole_queue=True)
    unfinished = [pending for pending in unfinished if not _may_follow(waits, pending, held)]
    found = [*late, *(_cycle(waits, cycle) for cycle in cycles), *map(Unfinished, _distinct(unfinished))]
    return found or list(map(Unfinished, _distinct(stuck)[: 0 if mismatched else 1]))


def _standstill(waits: Waits, rank: int, exempt: Collection[int]) -> Standstill | None:
    """How a dump shows that the rank's own GPU has stopped, although it has calls to work on."""
    queue = [call for call in waits.queues[rank] if call in waits.pending_of]
    if rank in exempt or not queue or queue[0].group.backend == "gloo":
        return None

    def is_finished_elsewhere(call: Call) -> bool:
        pending = waits.pending_of[call]
        return not pending.lacking and any(peer not in exempt for peer in pending.finished)

    def is_left_alone(call: Call) -> bool:
        pending = waits.pending_of[call]
        return is_finished_elsewhere(call) and len(pending.calls) == 1 and not pending.absent

    # An all_to_all with empty splits may finish without a rank. So the rank must have no other reason to wait.
    shared = [call for call in queue if needs_every_member(call)]
    if shared and (is_finished_elsewhere(shared[0]) or not waits.awaited_by(waits.pending_of[shared[0]])):
        # A group's calls run in order: a peer that has finished the second shows that the rank finished the first.
        passed = [call.group for call in shared if is_finished_elsewhere(call)]
        if len(set(passed)) < len(passed):
            return "passed"
    if any(map(is_left_alone, [queue[0], *(call for call in shared if call.op != "all_to_all")])):
        return "left alone"
    if queue[0].group in waits.timed_groups and not any(call in waits.progress.started for call in queue):
        return "not started"
    return None


def _late(waits: Waits, suspects: dict[int, Standstill | None]) -> list[Late]:
    """The suspects that some rank waits for, each with the call that shows it best."""

    def clearest_first(pending: Pending) -> tuple[bool, bool, bool, int]:
        waiting = [call for rank, call in pending.calls.items() if rank not in suspects]
        leading = [call for call in waiting if call in waits.leading]
        return (
            not leading,
            not pending.call.is_collective,
            not any(map(waits.is_first, leading)),
            -len(leading),
        )

    awaited = [each for each in waits.pending if not each.finished and each.calls.keys() - suspects.keys()]
    found: dict[tuple[Pending, Standstill | None], list[int]] = {}
    unplaced = set(suspects)
    for pending in sorted(awaited, key=clearest_first):
        for rank in sorted(unplaced & {*pending.lacking, *pending.calls}):
            unplaced.remove(rank)
            found.setdefault((pending, suspects[rank]), []).append(rank)
    late = [Late(tuple(ranks), pending, how) for (pending, how), ranks in found.items()]
    return sorted(late, key=lambda each: each.ranks)


def _holds_others_up(waits: Waits, pending: Pending) -> bool:
    """A call that some ranks have finished may only have been dumped too early, unless others wait for the rest."""
    if pending.call.group.backend == "gloo":
        return False
    return any(
        not other.finished and other.calls.keys() - pending.calls.keys()
        for other in waits.pending
        if not other.lacking.isdisjoint(pending.calls) or not other.calls.keys().isdisjoint(pending.calls)
    )


def _may_follow(waits: Waits, pending: Pending, held: set[Node]) -> bool:
    """Whether a member without a dump may itself be held up, in an earlier call that no dump shows."""
    return bool(held) and any(_may_be_held(waits, rank, pending, held) for rank in pending.absent)


def _may_be_held(waits: Waits, absent: int, pending: Pending, held: set[Node]) -> bool:
    """A rank that waits for it has got past its own peers. So could the absent one, if its peers are as far."""
    groups = [members for members in waits.peer_sets if absent in members]
    if not pending.call.is_collective:
        world = len(waits.history.ranks)
        return any(not held.isdisjoint(members) for members in groups if len(members) < world)

    def is_as_far(members: tuple[int, ...], shift: int) -> bool:
        return tuple(rank + shift for rank in members) in waits.peer_sets and all(
            0 <= _finished(waits, peer + shift) <= _finished(waits, peer) for peer in members if peer in held
        )

    shifts = [rank - absent for rank in pending.calls][:_MOST_COMPARED]
    return any(
        not any(is_as_far(members, shift) for shift in shifts)
        for members in groups
        if pending.calls.keys().isdisjoint(members) and not held.isdisjoint(members)
    )


def _finished(waits: Waits, rank: int) -> int:
    """How many calls a rank has finished, or -1 if its dump does not show that."""
    calls = waits.history.ranks[rank].calls
    return calls[-1].number + 1 - len(waits.queues.get(rank, ())) if calls else -1


def _distinct(calls: Iterable[Pending]) -> list[Pending]:
    """One call for each set of ranks. One that lacks few dumps says most about who is to blame."""
    kept: list[Pending] = []
    seen: set[int] = set()
    for pending in sorted(calls, key=lambda pending: (not pending.absent, len(pending.absent))):
        if seen.isdisjoint(ranks := pending.absent or pending.calls.keys()):
            kept.append(pending)
            seen.update(ranks)
    return kept


def _cycle(waits: Waits, nodes: set[Node]) -> Cycle | Late:
    ranks = sorted(node for node in nodes if isinstance(node, int))
    for pending in (pending for pending in waits.pending if pending.call.is_collective):
        for rank in sorted(pending.lacking.intersection(ranks)):
            if any(_has_gone_on(waits, peer, rank) for peer in pending.calls):
                return Late((rank,), pending, None)
    leading = ([call for call in waits.queues[rank] if call in waits.leading] for rank in ranks)
    return Cycle(tuple(calls[-1] for calls in leading))


def _has_gone_on(waits: Waits, peer: int, rank: int) -> bool:
    """Whether the rank's unfinished calls were no obstacle to a peer, which has the same and finished later ones."""
    theirs = [call for call in waits.queues[peer] if call in waits.leading]
    overtaken = {(call.number, call.op) for call in theirs if call.number < theirs[-1].number}
    return overtaken >= {(call.number, call.op) for call in waits.queues[rank]}
