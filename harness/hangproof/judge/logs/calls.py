"""The rank that made another call than its peers did."""

from __future__ import annotations

from collections.abc import Sequence

from hangproof.judge.logs.facts import Facts, cite_waits, finding, in_sets, lines_of, ranks_of
from hangproof.model import logs
from hangproof.model.causes import Cause
from hangproof.model.findings import Finding
from hangproof.model.logs import Ranks, Wait, Waiting
from hangproof.model.verdict import Outcome

# A rank may be through one of these while its peers are still in it.
_ROOTED = ("BROADCAST", "REDUCE", "GATHER", "SCATTER")


def at_one_number(facts: Facts) -> Finding | None:
    """Calls with the same sequence number on one group differ in their operation or size."""
    for waits in facts.by_group.values():
        numbered = [wait for wait in waits if wait.op and not wait.is_p2p and wait.seq is not None]
        lowest = min((wait.seq or 0 for wait in numbered), default=None)
        # DETAIL has compared its fingerprints with each other, whatever their numbers.
        paired = _fingerprints(waits) or [wait for wait in numbered if wait.seq == lowest]
        if len(waiting := in_sets(paired)) < 2 or not _cannot_match(waiting):
            continue
        is_reported = paired[0].ending == "mismatch"
        culprits = (
            _odd_ones(facts, waiting, facts.size_of(waits)) if len(ranks_of(paired)) == len(paired) else ()
        )
        is_proven = (
            is_reported or paired[0].group == logs.DEFAULT_GROUP or not paired[0].group.startswith("#")
        )
        return _different(waiting, culprits, Outcome.DESYNC if is_reported else Outcome.HANG, is_proven)
    return None


def by_size_error(facts: Facts) -> Finding | None:
    """gloo got more bytes than it had room for, or a rank could not unpickle what it got. Either end may be wrong."""
    mismatches = [wait for wait in facts.log.waits if wait.ending == "mismatch"]
    if not mismatches:
        return None
    waiting = in_sets(mismatches) + in_sets(wait for wait in facts.log.waits if wait.ending != "mismatch")
    culprits = (0, 1) if facts.log.world_size == 2 and facts.log.is_size_known else ()
    found = logs.DifferentCalls(waiting, culprits, (), cite_waits(waiting))
    return finding(
        Outcome.DESYNC, Cause.ARGUMENT_MISMATCH, found, culprits, lines_of(waiting), is_certain=True
    )


def among_all_ranks(facts: Facts) -> Finding | None:
    """Every rank waits, but not all in the same call."""
    waits = list(facts.wait_of.values())
    if facts.unseen or len(waits) != len(facts.log.waits) or all(wait.ending != "timeout" for wait in waits):
        return None
    waiting = in_sets(waits)
    if not facts.has_every_rank and len(waits) < 4:
        return None
    if any(wait.is_p2p for wait in waits):
        # The two ends of a message differ by design. Two ranks that both send, or both receive, are stuck.
        is_deadlock = len(waits) == 2 and waits[0].op == waits[1].op != "COALESCED"
        return (
            _different(waiting, (0, 1), Outcome.HANG, False, Cause.UNMATCHED_MESSAGE) if is_deadlock else None
        )
    if len(waiting) != 2 or not all(each.wait.op or each.wait.group for each in waiting):
        return None
    most, fewest = (each.wait for each in waiting)
    is_alone = len(waiting[1].ranks) == 1
    if most.group != fewest.group:
        is_odd = is_alone and bool(most.group and fewest.group)
    elif most.seq is not None and fewest.seq is not None:
        is_odd = is_alone and len(waits) > 2 and _is_left_behind(fewest, most)
    else:
        is_odd = most.seq == fewest.seq and bool(most.op and fewest.op) and most.op != fewest.op
    return _different(waiting, _odd_ones(facts, waiting, len(waits)), Outcome.HANG, False) if is_odd else None


def _fingerprints(waits: Sequence[Wait]) -> list[Wait]:
    return [wait for wait in waits if wait.ending == "mismatch" and wait.op.isupper()]


def _cannot_match(waiting: Sequence[Waiting]) -> bool:
    sizes = {each.wait.size for each in waiting} - {""}
    return len({(each.wait.op, each.wait.seq) for each in waiting}) > 1 or len(sizes) > 1


def _is_left_behind(one: Wait, others: Wait) -> bool:
    """It is still in a call that its peers have finished, and that none of them could finish without it."""
    return bool(one.group) and (one.seq or 0) < (others.seq or 0) and bool(one.op) and one.op not in _ROOTED


def _odd_ones(facts: Facts, waiting: Sequence[Waiting], members: int) -> Ranks:
    """The minority. Where the sets are even, all of them; and nobody, if the unseen ranks could tip the scale."""
    most, rest = len(waiting[0].ranks), [rank for each in waiting[1:] for rank in each.ranks]
    unseen, second = max(members - most - len(rest), 0), len(waiting[1].ranks)
    if most > second + unseen or (len(rest) == 1 and most >= 3):
        return tuple(sorted(rest))
    return (
        tuple(sorted((*waiting[0].ranks, *rest)))
        if most == second and not unseen and facts.has_every_rank
        else ()
    )


def _different(
    waiting: Sequence[Waiting],
    culprits: Ranks,
    outcome: Outcome,
    is_certain: bool,
    cause: Cause | None = None,
) -> Finding:
    ordered = tuple(sorted(waiting, key=lambda each: (set(each.ranks).isdisjoint(culprits), each.ranks)))
    calls = {(each.wait.op, each.wait.seq, each.wait.group) for each in waiting}
    # NCCL's barrier is an all-reduce of one element.
    has_barrier = any((each.wait.op, each.wait.size) == ("ALLREDUCE", "1") for each in waiting)
    cause = cause or (
        Cause.ARGUMENT_MISMATCH if len(calls) == 1 and not has_barrier else Cause.DIFFERENT_COLLECTIVES
    )
    found = logs.DifferentCalls(ordered, culprits, (), cite_waits(ordered))
    return finding(outcome, cause, found, culprits, lines_of(ordered), is_certain=is_certain)
