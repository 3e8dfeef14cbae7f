"""From the place where ranks are stuck, back to the divergence behind it."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from hangproof.judge import alignment, blame, swallowing
from hangproof.judge.blame import Blame, Camp
from hangproof.judge.matching import difference
from hangproof.model.diagnosis import Slot
from hangproof.model.history import Call, History
from hangproof.model.verdict import Cause


class Divergence(NamedTuple):
    blame: Blame
    slot: Slot


def trace(history: History, call: Call, peer: int, instead: dict[int, Call | None]) -> Divergence:
    """`peer` did not match `call`. `instead` has what ranks without a call in that slot are doing."""
    if call.op == "new_group":
        return _trace_groups(history, call, peer, instead)
    a, b = alignment.sequences(history, call.group, (call.rank, peer))
    stop = next((at for at, own in enumerate(a) if own is call), None)
    if stop is None or stop > len(b):  # the ring wrapped over the calls in between
        a, b, stop = [call], list(filter(None, [history.slot(call.group, call.index).get(peer)])), 0
    at = alignment.first_divergence(history.sources, a, b, stop)
    one, other = camps(history, a[at], b[at] if at < len(b) else instead.get(peer), peer, instead)
    one = replace(one, detour=alignment.detour(a, b, at))
    other = replace(other, detour=alignment.detour(b, a, at))
    slot = Slot(call.group, a[at].index)
    if (
        at < len(b)
        and a[at].site.identity == b[at].site.identity
        and bool(one.exception) == bool(other.exception)
    ):
        return Divergence(blame.even(Cause.ARGUMENT_MISMATCH, one, other), slot)
    found = blame.assign(one, other)
    if found.cause in (Cause.HIDDEN_EXCEPTION, Cause.SHARED_GROUP):
        return Divergence(found, slot)
    if alignment.swap_at(history.sources, a, b, at) and not _is_shifted(a, b, at):
        found = blame.even(Cause.REORDERED_COLLECTIVES, one, other)
    elif found.cause == Cause.DIFFERENT_COLLECTIVES and at < len(b) and a[at].op == b[at].op:
        found = replace(found, cause=Cause.ARGUMENT_MISMATCH if difference(a[at], b[at]) else found.cause)
    elif found.cause == Cause.UNEVEN_STEPS:
        found, slot = _skipped_backward(found, a[:at], b[:at]) or (found, slot)
    return Divergence(swallowing.explains(found) or found, slot)


def camps(
    history: History, call: Call, answer: Call | None, peer: int, instead: dict[int, Call | None]
) -> tuple[Camp, Camp]:
    """Sort the group's members by whether they did as `call.rank` or as `peer` did."""
    like_call, like_answer = {call.rank}, {peer}
    for rank in set(call.group.members) - {call.rank, peer}:
        move = history.slot(call.group, call.index).get(rank)
        if move is None and rank not in instead:
            continue  # it has not got here yet
        move = move or instead[rank]
        (like_call if _likeness(move, call) > _likeness(move, answer) else like_answer).add(rank)
    return (
        Camp(history, tuple(sorted(like_call)), call.rank, call),
        Camp(history, tuple(sorted(like_answer)), peer, answer),
    )


def _likeness(one: Call | None, other: Call | None) -> int:
    if one is None or other is None:
        return 3 if one is other else 0
    same_slot = one.group == other.group and difference(one, other) is None
    return 2 * (one.site.identity == other.site.identity) + same_slot


def _is_shifted(a: list[Call], b: list[Call], at: int) -> bool:
    """In a loop of two calls, skipping one makes the rest look swapped, on every step that follows."""
    sites = [[call.site.identity for call in calls[at:]] for calls in (a, b)]
    length = min(map(len, sites)) - 1
    repeats = len(set(sites[0][:length])) < length
    return repeats and any(x[1 : length + 1] == y[:length] for x, y in (sites, sites[::-1]))


def _skipped_backward(found: Blame, a: list[Call], b: list[Call]) -> Divergence | None:
    """Ranks that seem to have run out of steps, but made a forward pass whose backward never came."""
    if not a:
        return None
    ahead, short = (a, b) if a[0].rank == found.callers.rank else (b, a)
    if sum(call.forwards for call in short) <= sum(call.forwards for call in ahead):
        return None
    for own, theirs in zip(short, ahead, strict=True):
        if own.forwards > theirs.forwards > 0:
            callers, others = replace(found.callers, call=theirs), replace(found.others, call=own)
            skipped = Blame(Cause.SKIPPED_COLLECTIVE, found.culprits, callers, others)
            return Divergence(skipped, Slot(theirs.group, theirs.index))
    return None


def _trace_groups(history: History, call: Call, peer: int, instead: dict[int, Call | None]) -> Divergence:
    """Groups are named by counting, so every rank has to create every group, in one order."""
    created = {
        rank: {c.group.name: c for c in log.calls if c.op == "new_group"}
        for rank, log in history.ranks.items()
        if not log.absent
    }
    own, theirs = next(
        (
            (own, theirs)
            for name, own in created[call.rank].items()
            if (theirs := created[peer].get(name)) and theirs.group != own.group
        ),
        (call, instead.get(peer)),
    )
    same = {rank for rank, calls in created.items() if any(c.group == own.group for c in calls.values())}
    rest = {peer} | (created.keys() - same)
    one = Camp(history, tuple(sorted(same - {peer})), own.rank, own)
    found = blame.assign(one, Camp(history, tuple(sorted(rest)), peer, theirs))
    if found.cause != Cause.HIDDEN_EXCEPTION:
        found = replace(found, cause=Cause.GROUP_MISMATCH)
    return Divergence(found, Slot(own.group, own.index))
