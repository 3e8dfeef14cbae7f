"""Ranks that wait for calls that have not come. Follow the waits to the rank that holds the others up."""

from __future__ import annotations

from dataclasses import replace

from hangproof import frameworks
from hangproof.judge import blame, divergence, stalls, waiting
from hangproof.judge.blame import Camp
from hangproof.judge.explaining import explain, moment, name_call, places_of
from hangproof.model.diagnosis import Diagnosis, Ending
from hangproof.model.history import Call, History, State
from hangproof.model.operations import MESSAGE_OPS, Group
from hangproof.model.verdict import Cause, Outcome


def diagnose_waits(history: History, ending: Ending) -> Diagnosis | None:
    pending = waiting.pending_calls(history)
    missing = {rank: waiting.missing_ranks(history, call) for rank, call in pending.items()}
    waiters = {rank for rank, ranks in missing.items() if ranks}
    proven = {wait.call.rank for wait in waiting.endless_waits(history)}
    if dropped := _dropped_message(pending):
        return dropped
    if not proven and (rival := _rival_group(history, pending)):
        return _diverged(history, *rival, dict(pending), certain=False)
    awaited = {peer for rank in proven or waiters for peer in missing.get(rank, ())}
    groups = {pending[rank].group for rank in waiters}
    left = {rank for rank in awaited - waiters if _has_left(history, rank, groups)}
    if left:
        rank = min(rank for rank in waiters if missing[rank] & left)
        peer = min(missing[rank] & left)
        complete = not any(log.gap for log in history.ranks.values())
        certain = complete and waiting.has_left(history.ranks[peer], pending[rank].group)
        return _diverged(history, pending[rank], peer, {**pending, **dict.fromkeys(left)}, certain)
    if awaited - waiters and not proven:
        return stalls.held_up_by(history, sorted(awaited - waiters), pending, ending)
    if not waiters:
        return _queued_behind_a_message(history, pending)
    cycle = _cycle(missing, (proven & waiters) or waiters)
    rank = min(cycle, key=lambda rank: _where_to_start(pending[rank]))
    peer = cycle[(cycle.index(rank) + 1) % len(cycle)]
    if any(pending[member].op in MESSAGE_OPS for member in cycle):
        return _message_cycle(history, [pending[member] for member in cycle], bool(proven))
    return _diverged(history, pending[rank], peer, dict(pending), bool(proven))


def diagnose_abandoned(history: History) -> Diagnosis | None:
    """Every rank exited, as none looked at the result of a queued call that could never finish."""
    for call in waiting.abandoned_calls(history):
        missing = waiting.needed_ranks(history, call)
        found = _diverged(history, call, min(missing), dict.fromkeys(missing), certain=True)
        return replace(found, outcome=Outcome.DESYNC)
    return None


def _rival_group(history: History, pending: dict[int, Call]) -> tuple[Call, int] | None:
    """A rank that formed another group under the same name. It may have been taken for a member of this one."""
    for call in (call for call in pending.values() if call.op == "new_group"):
        for group, made in history.made.items():
            if group.name == call.group.name and not group.backend and group != call.group:
                return call, min(made)
    return None


def _where_to_start(call: Call) -> tuple[bool, bool, int, int]:
    """In a cycle, the smallest group says most: ranks outside it have no part in its calls."""
    return (call.op in MESSAGE_OPS, call.op != "new_group", len(call.group.members), call.rank)


def _has_left(history: History, rank: int, groups: set[Group]) -> bool:
    log = history.ranks[rank]
    hung_up = any(
        other.failure and frameworks.is_lost_peer(other.failure) for other in history.ranks.values()
    )
    return log.gone or log.exiting or hung_up or not log.left.isdisjoint(groups)


def _cycle(missing: dict[int, set[int]], among: set[int]) -> list[int]:
    path = [min(among)]
    while (step := min((missing[path[-1]] & among) or missing[path[-1]])) not in path:
        if not missing.get(step):
            return path
        path.append(step)
    return path[path.index(step) :]


def _diverged(
    history: History, call: Call, peer: int, instead: dict[int, Call | None], certain: bool
) -> Diagnosis:
    if call.op in MESSAGE_OPS:
        summary = (
            f"rank {call.rank} waits in {name_call(call)}, which finished without its part{moment(call)}"
        )
        return _unmatched_message(summary, (call.rank, peer), [call], certain)
    found = divergence.trace(history, _unanswered_creation(history, call, peer) or call, peer, instead)
    return explain(found.blame, found.slot, Outcome.HANG, certain)


def _unanswered_creation(history: History, call: Call, peer: int) -> Call | None:
    """A group that connects in its first call can be created by some of its members alone."""
    forming = call.group._replace(incarnation=0, backend="")
    created = history.slot(forming, call.group.incarnation - 1) if call.group.queues else {}
    own = created.get(call.rank)
    return own if own and own.op == "new_group" and peer not in created else None


def _message_cycle(history: History, calls: list[Call], certain: bool) -> Diagnosis:
    camps = [Camp(history, (call.rank,), call.rank, call) for call in calls]
    raised = [camp for camp in camps if camp.exception]
    if 0 < len(raised) < len(camps):
        other = next(camp for camp in camps if not camp.exception)
        return explain(blame.assign(raised[0], other), None, Outcome.HANG, certain)
    calls = sorted(calls, key=lambda call: (call.op not in MESSAGE_OPS, call.rank))
    waits = ", ".join(f"rank {call.rank} in {name_call(call)}" for call in calls[:4])
    summary = f"the ranks wait for each other: {waits}{', ...' if len(calls) > 4 else ''}"
    return _unmatched_message(summary, tuple(call.rank for call in calls), calls, certain)


def _dropped_message(pending: dict[int, Call]) -> Diagnosis | None:
    for call in pending.values():
        if (other := call.partner) and other.state == State.DROPPED:
            summary = f"rank {other.rank} dropped the handle of its {name_call(other)}, which cancels it"
            fix = "keep the handle that isend or irecv returns, and wait for it."
            return _unmatched_message(summary, (other.rank,), [other, call], False, fix)
    return None


def _queued_behind_a_message(history: History, pending: dict[int, Call]) -> Diagnosis | None:
    """NCCL may run a group's messages in turn with its collectives, whether or not anybody waits for them."""
    for message in waiting.unanswered_messages(history):
        call = pending.get(message.rank)
        if call and call.group == message.group and pending.keys() >= set(call.group.members):
            summary = f"the {name_call(call)} of rank {call.rank} is queued behind its unanswered {name_call(message)}"
            fix = "answer the message before the collective, or give messages a group of their own."
            return _unmatched_message(summary, (call.rank,), [message, call], False, fix)
    return None


def _unmatched_message(
    summary: str, culprits: tuple[int, ...], calls: list[Call], certain: bool, fix: str = ""
) -> Diagnosis:
    return Diagnosis(
        Outcome.HANG,
        Cause.UNMATCHED_MESSAGE,
        certain,
        summary,
        tuple(sorted(culprits)),
        places_of((call.rank, call.site.user_frame) for call in calls),
        fix=fix or "give each send a recv with the same tag, and have one side receive first or use isend.",
    )
