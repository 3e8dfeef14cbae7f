"""From the place where ranks are stuck, back to the divergence behind it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from hangproof.judge.blame import alignment, forks, likely_fork, modules, rules, swallowed
from hangproof.judge.blame.rank_set import Blame, Fork, RankSet
from hangproof.judge.proofs.matching import difference
from hangproof.model.history import Call, History, Position
from hangproof.model.operations import SPLIT
from hangproof.model.verdict import Cause


class Divergence(NamedTuple):
    blame: Blame
    position: Position


def trace(history: History, call: Call, peer: int, instead: Mapping[int, Call | None]) -> Divergence:
    """Find where `peer` first parted from the rank whose `call` it did not match, and whom to blame.

    `instead` has what the ranks that lack a call with that sequence number are doing; None if they have left.
    """
    if call.op == "new_group":
        return _trace_groups(history, call, peer, instead)
    a, b = alignment.with_early_calls(history, call.group, (call.rank, peer))
    stop = next((at for at, own in enumerate(a) if own is call), None)
    if stop is None or stop > len(b):  # the ring wrapped over the calls in between
        a, b, stop = [call], list(filter(None, [history.calls_at(call.group, call.seq).get(peer)])), 0
    at = alignment.first_divergence(history.sources, a, b, stop)
    found = _blame_at(history, a, b, at, peer, instead)
    if call.op == SPLIT and found.blame.cause == Cause.EXTRA_COLLECTIVE:
        return found._replace(blame=replace(found.blame, cause=Cause.GROUP_MISMATCH))
    if not found.blame.swallowed and (sets := modules.first_difference(history, call, peer)):
        return found._replace(blame=rules.assign(*sets))
    if _may_follow_a_skip(found.blame) and (skip := forks.first_skip(history, a, b, at)) is not None:
        earlier = _blame_at(history, a, b, skip, peer, {})
        return earlier if earlier.blame.fork else found
    return found


def _blame_at(
    history: History, a: list[Call], b: list[Call], at: int, peer: int, instead: Mapping[int, Call | None]
) -> Divergence:
    one, other = split_ranks(history, a[at], b[at] if at < len(b) else instead.get(peer), peer, instead)
    one = replace(one, detour=alignment.detour(a, b, at))
    other = replace(other, detour=alignment.detour(b, a, at))
    position = Position(a[at].group, a[at].seq)
    same_site = at < len(b) and a[at].site.identity == b[at].site.identity
    if same_site and bool(one.exception) == bool(other.exception) and not forks.find(one, other):
        return Divergence(rules.minority_or_both(Cause.ARGUMENT_MISMATCH, one, other), position)
    found = rules.assign(one, other)
    if found.cause in (Cause.HIDDEN_EXCEPTION, Cause.SHARED_GROUP):
        return Divergence(found, position)
    fork = found.fork if found.fork and found.fork.is_observed else None
    if alignment.swap_at(history.sources, a, b, at) and not _is_shifted(a, b, at) and not _is_a_jump(fork):
        found = replace(rules.minority_or_both(Cause.REORDERED_COLLECTIVES, one, other), fork=fork)
    elif found.cause == Cause.DIFFERENT_COLLECTIVES and at < len(b) and a[at].op == b[at].op:
        found = replace(found, cause=Cause.ARGUMENT_MISMATCH if difference(a[at], b[at]) else found.cause)
    elif found.cause == Cause.UNEVEN_STEPS:
        found, position = _skipped_backward(found, a[:at], b[:at]) or (found, position)
    if (missed := found.callers.call) and missed.is_collective and missed.group != position.group:
        position = Position(missed.group, missed.seq)
    return Divergence(swallowed.reassign(found) or found, position)


def _is_a_jump(fork: Fork | None) -> bool:
    return fork is not None and bool(fork.control.exit or fork.control.ends_a_loop)


def _may_follow_a_skip(blame: Blame) -> bool:
    """Ranks that are a step apart part at the end of their loop, or at a condition on its counter."""
    fork = blame.fork
    if blame.cause in (Cause.HIDDEN_EXCEPTION, Cause.SHARED_GROUP):
        return False
    if fork is None or not fork.is_observed or fork.control.kind != "branch":
        return True
    return fork.control.reads_counter and not fork.is_about_rank(blame.others.rank)


def split_ranks(
    history: History, call: Call, other_call: Call | None, peer: int, instead: Mapping[int, Call | None]
) -> tuple[RankSet, RankSet]:
    """Sort the group's members by whether they did as `call.rank` or as `peer` did."""
    like_call, like_other_call = {call.rank}, {peer}
    for rank in set(call.group.members) - {call.rank, peer}:
        move = history.calls_at(call.group, call.seq).get(rank)
        if move is None and rank not in instead:
            continue  # it has not got here yet
        move = move or instead[rank]
        (like_call if _likeness(move, call) > _likeness(move, other_call) else like_other_call).add(rank)
    return (
        RankSet(history, tuple(sorted(like_call)), call.rank, call),
        RankSet(history, tuple(sorted(like_other_call)), peer, other_call),
    )


def _likeness(one: Call | None, other: Call | None) -> int:
    if one is None or other is None:
        return 3 if one is other else 0
    can_match = one.group == other.group and difference(one, other) is None
    return 2 * (one.site.identity == other.site.identity) + can_match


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
            fork = forks.find(callers, others) or likely_fork.in_a_step(callers)
            skipped = Blame(Cause.SKIPPED_COLLECTIVE, found.culprits, callers, others, fork=fork)
            return Divergence(skipped, Position(theirs.group, theirs.seq))
    return None


def _trace_groups(history: History, call: Call, peer: int, instead: Mapping[int, Call | None]) -> Divergence:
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
    one = RankSet(history, tuple(sorted(same - {peer})), own.rank, own)
    found = rules.assign(one, RankSet(history, tuple(sorted(rest)), peer, theirs))
    if found.cause != Cause.HIDDEN_EXCEPTION:
        found = replace(found, cause=Cause.GROUP_MISMATCH)
    return Divergence(found, Position(own.group, own.seq))
