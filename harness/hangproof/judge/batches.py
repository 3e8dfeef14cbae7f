"""Batches of sends and recvs that cannot connect, where a group makes its communicators on first use."""

from __future__ import annotations

from hangproof.judge.places import call_lines, places_of
from hangproof.model import causes
from hangproof.model.findings import Finding
from hangproof.model.history import Call, History, RankLog
from hangproof.model.operations import P2P_OPS, Group
from hangproof.model.verdict import Outcome


def _entered_messages(history: History) -> list[Call]:
    """The sends and recvs that a host has not come back from, as when it connects."""
    return [call for log in history.ranks.values() for call in log.entered_calls if call.op in P2P_OPS]


def connecting_ranks(history: History) -> set[int]:
    """Those whose hosts may be connecting for a message. A batch may do that as it ends, which has no record."""
    entered = _entered_messages(history)
    partners = (call.partner for call in entered if call.partner)
    ending = [call for call in partners if call.operation.is_batched and not call.held_at]
    return {call.rank for call in (*entered, *ending)}


def diagnose(history: History) -> Finding | None:
    """For a job that has stalled. Other backends allow both of these, but there no host stays in its call."""
    entered = _entered_messages(history) if history.is_complete and not history.absent else []
    for call in entered:
        if (other := call.partner) and other.operation.is_batched != call.operation.is_batched:
            ends = (call, other) if call.operation.is_batched else (other, call)
            culprits = tuple(sorted(end.rank for end in ends))
            return Finding(
                Outcome.HANG, causes.MixedBatch(*ends), False, culprits, places_of(call_lines(ends))
            )
    for call in entered:
        if not call.operation.is_batched:
            continue
        # A peer's host stays in the first call of its batch, so this one may have no partner yet.
        if (lacking := _never_connected(history, call)) and call.operation.peer not in lacking:
            places = places_of(call_lines([call]))
            return Finding(Outcome.HANG, causes.FirstBatch(call, lacking), False, lacking, places)
    return None


def _never_connected(history: History, call: Call) -> tuple[int, ...]:
    """The members that have had no use for the group's communicator, if this call is the first to need it."""
    if any(history.next_seq.get(call.group, {}).values()):
        return ()
    if _batched_calls(history.ranks[call.rank], call.group) != [call]:
        return ()
    return tuple(rank for rank in call.group.members if not _batched_calls(history.ranks[rank], call.group))


def _batched_calls(log: RankLog, group: Group) -> list[Call]:
    return [call for call in log.calls if call.operation.is_batched and call.group == group]
