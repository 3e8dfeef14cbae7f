"""Ranks wait for calls that have not come. Follow the waits to the rank that holds the others up."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from hangproof import frameworks
from hangproof.judge import stalls
from hangproof.judge.blame import decision, divergence, rules
from hangproof.judge.blame.finding import finding_of
from hangproof.judge.blame.rank_set import RankSet
from hangproof.judge.places import call_lines, places_of
from hangproof.judge.proofs import wait_graph
from hangproof.model import causes
from hangproof.model.ending import Ending
from hangproof.model.findings import Finding
from hangproof.model.history import Call, History, State
from hangproof.model.operations import P2P_OPS, SPLIT, Group
from hangproof.model.verdict import Outcome


def diagnose(history: History, ending: Ending, idle_ranks_left: bool = False) -> Finding | None:
    """None if no rank lacks a call that another waits in.

    With `idle_ranks_left`, a rank that waits in no call is taken to have left, for records that cannot tell.
    """
    pending = wait_graph.pending_calls(history)
    missing = {rank: wait_graph.missing_ranks(history, call) for rank, call in pending.items()}
    waiters = {rank for rank, ranks in missing.items() if ranks}
    proven = {wait.call.rank for wait in wait_graph.endless_waits(history)}
    if dropped := _dropped_handle(pending):
        return dropped
    if not proven and (rival := _rival_group(history, pending)):
        return _diverged(history, *rival, pending, certain=False)

    awaited = {peer for rank in proven or waiters for peer in missing.get(rank, ())} - waiters
    groups = {pending[rank].group for rank in waiters}
    left = {rank for rank in awaited if _has_left(history, rank, groups)}
    if idle_ranks_left:
        left |= awaited - pending.keys()
    if left:
        rank = min(rank for rank in waiters if missing[rank] & left)
        peer = min(missing[rank] & left)
        certain = history.is_complete and wait_graph.has_left(history.ranks[peer], pending[rank].group)
        return _diverged(history, pending[rank], peer, {**pending, **dict.fromkeys(left)}, certain)
    if awaited and not proven:
        return stalls.held_up_by(history, sorted(awaited), pending, ending)
    if not waiters:
        return _queued_behind_p2p(history, pending)

    cycle = _cycle(missing, (proven & waiters) or waiters)
    if any(pending[member].op in P2P_OPS for member in cycle):
        return _p2p_cycle(history, [pending[member] for member in cycle], bool(proven))
    awaits = dict(zip(cycle, [*cycle[1:], cycle[0]], strict=True))
    rank = min(cycle, key=lambda rank: _most_telling_first(history, pending[rank], awaits[rank]))
    peer = awaits[rank]
    return _diverged(history, pending[rank], peer, pending, bool(proven))


def abandoned_call(history: History) -> Finding | None:
    """Every rank exited, as none looked at the result of a queued call that could never finish."""
    calls = wait_graph.abandoned_calls(history)
    if not calls:
        return None
    missing = wait_graph.needed_ranks(history, calls[0])
    found = _diverged(history, calls[0], min(missing), dict.fromkeys(missing), certain=True)
    return replace(found, outcome=Outcome.DESYNC)


def _rival_group(history: History, pending: Mapping[int, Call]) -> tuple[Call, int] | None:
    """A rank that formed another group under the same name. It may have been taken for a member of this one."""
    for call in (call for call in pending.values() if call.op == "new_group"):
        for group, callers in history.next_seq.items():
            if group.name == call.group.name and not group.backend and group != call.group:
                return call, min(callers)
    return None


def _most_telling_first(history: History, call: Call, peer: int) -> tuple[bool, bool, int, int]:
    """In a cycle, a call that the peer has gone past; or that of the smallest group, as others have no part in it."""
    was_passed = RankSet(history, (call.rank,), call.rank, call).has_gone_on_with(peer)
    return (call.op not in ("new_group", SPLIT), not was_passed, len(call.group.members), call.rank)


def _has_left(history: History, rank: int, groups: set[Group]) -> bool:
    log = history.ranks[rank]
    hung_up = any(
        other.failure and frameworks.is_lost_peer(other.failure) for other in history.ranks.values()
    )
    return log.gone or log.exiting or hung_up or not log.destroyed.isdisjoint(groups)


def _cycle(missing: Mapping[int, set[int]], among: set[int]) -> list[int]:
    """Ranks that each wait for the next, and the last for the first; or the chain, if it does not close."""
    path = [min(among)]
    while (step := min((missing[path[-1]] & among) or missing[path[-1]])) not in path:
        if not missing.get(step):
            return path
        path.append(step)
    return path[path.index(step) :]


def _diverged(
    history: History, call: Call, peer: int, instead: Mapping[int, Call | None], certain: bool
) -> Finding:
    """`peer` will not make its part of `call`. `instead` has what ranks are doing in its place."""
    if call.op in P2P_OPS:
        hang = _p2p_hang(causes.UnansweredP2P(call, peer_exited=True), (call.rank, peer), [call], certain)
        return _with_a_skipped_message(history, hang, [call])
    found = divergence.trace(history, _unanswered_creation(history, call, peer) or call, peer, instead)
    return finding_of(*found, Outcome.HANG, certain)


def _unanswered_creation(history: History, call: Call, peer: int) -> Call | None:
    """The `new_group` that the peer lacks, where the wait is in its split, or in the group's first call."""
    if call.op == SPLIT and call.site.label == "new_group":
        earlier = reversed(history.ranks[call.rank].calls)
        return next((own for own in earlier if own.op == "new_group" and own.number < call.number), None)
    forming = call.group.without_backend()._replace(incarnation=0)
    created = history.calls_at(forming, call.group.incarnation - 1) if call.group.queues else {}
    own = created.get(call.rank)
    return own if own and own.op == "new_group" and peer not in created else None


def _p2p_cycle(history: History, calls: list[Call], certain: bool) -> Finding:
    sets = [RankSet(history, (call.rank,), call.rank, call) for call in calls]
    raised, rest = [s for s in sets if s.exception], [s for s in sets if not s.exception]
    if raised and rest:
        return finding_of(rules.assign(raised[0], rest[0]), None, Outcome.HANG, certain)
    calls = sorted(calls, key=lambda call: (call.op not in P2P_OPS, call.rank))
    hang = _p2p_hang(causes.P2PCycle(tuple(calls)), (call.rank for call in calls), calls, certain)
    return _with_a_skipped_message(history, hang, [call for call in calls if call.op in P2P_OPS])


def _with_a_skipped_message(history: History, found: Finding, calls: Iterable[Call]) -> Finding:
    """Blame one end alone, if it was seen to pass over its part of one of these."""
    decided = next(filter(None, (decision.behind_message(history, call) for call in calls)), None)
    return replace(found, culprits=decided.sides[0].ranks, decision=decided) if decided else found


def _dropped_handle(pending: Mapping[int, Call]) -> Finding | None:
    for call in pending.values():
        if (other := call.partner) and other.state == State.DROPPED:
            return _p2p_hang(causes.DroppedHandle(other), [other.rank], [other, call], certain=False)
    return None


def _queued_behind_p2p(history: History, pending: Mapping[int, Call]) -> Finding | None:
    """NCCL may run a group's sends and recvs in turn with its collectives, whether or not anybody waits."""
    for p2p in wait_graph.unanswered_p2p(history):
        call = pending.get(p2p.rank)
        if call and call.group == p2p.group and pending.keys() >= set(call.group.members):
            return _p2p_hang(causes.QueuedBehindP2P(call, p2p), [call.rank], [p2p, call], certain=False)
    return None


def _p2p_hang(
    evidence: causes.Evidence, culprits: Iterable[int], calls: Sequence[Call], certain: bool
) -> Finding:
    return Finding(Outcome.HANG, evidence, certain, tuple(sorted(culprits)), places_of(call_lines(calls)))
