"""Nothing moves, and the ledgers do not prove why. The stacks say where."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from hangproof import frameworks
from hangproof.judge.blocked_on import blocker_at
from hangproof.judge.places import Candidate, call_lines, current_lines, lines_outside_ranks, places_of
from hangproof.judge.proofs import wait_graph
from hangproof.model import causes
from hangproof.model.causes import Cause, Waiters
from hangproof.model.ending import Ending
from hangproof.model.findings import Finding, Place
from hangproof.model.frames import innermost_user_frame
from hangproof.model.history import Call, History, RankLog, State
from hangproof.model.operations import STORE_WAIT
from hangproof.model.verdict import Outcome


def diagnose(history: History, ending: Ending) -> Finding:
    """Judge a stall in which no rank is known to lack a peer's call."""
    pending = wait_graph.pending_calls(history)
    alive = [rank for rank, log in history.ranks.items() if log.running]
    if not alive:
        places = places_of(lines_outside_ranks(history))
        return Finding(Outcome.HANG, causes.CommandStalled(ending.seconds), certain=False, places=places)
    if elsewhere := [rank for rank in alive if rank not in pending or pending[rank].op == STORE_WAIT]:
        return held_up_by(history, elsewhere, pending, ending)
    waiters = waiters_in(pending)
    if waiters.call.op == "init_process_group":
        return rendezvous(history, pending, ending)
    evidence: causes.Evidence = causes.CollectiveStalled(waiters, ending.seconds)
    if history.absent:
        evidence = causes.UnrecordedRanks(history.absent_nodes, waiters, ending.seconds)
    return Finding(Outcome.HANG, evidence, certain=False, places=places_of(call_lines(pending.values())))


def as_spinning(found: Finding) -> Finding:
    """The finding for a stall, where the ranks were seen to be waiting for their devices."""
    evidence = found.evidence
    if isinstance(evidence, causes.HeldUp):
        return replace(found, evidence=replace(evidence, is_spinning=True))
    return found


def timed_out(history: History, ending: Ending) -> Finding:
    """The job reached its time limit. Name the ranks that the others were waiting for, if any."""
    waiters, late, places = _awaited_ranks(history)
    evidence = causes.TimeLimit(ending.seconds, waiters if late else None, late)
    return Finding(Outcome.TIMEOUT, evidence, certain=False, culprits=late, places=places)


def kept_waiting(history: History, ending: Ending) -> Finding:
    """Ranks have waited long in one call, while the job as a whole still moves."""
    waiters, late, places = _awaited_ranks(history)
    evidence = causes.KeptWaiting(ending.seconds, waiters, late)
    return Finding(Outcome.HANG, evidence, certain=False, culprits=late, places=places)


def _awaited_ranks(history: History) -> tuple[Waiters | None, tuple[int, ...], tuple[Place, ...]]:
    """The ranks that wait, those that they wait for, and where the latter are."""
    pending = wait_graph.pending_calls(history)
    missing = {rank: wait_graph.missing_ranks(history, call) for rank, call in pending.items()}
    waiting = {rank: call for rank, call in pending.items() if missing[rank]}
    late = {peer for ranks in missing.values() for peer in ranks} - waiting.keys()
    logs = sorted(history.ranks.values(), key=lambda log: log.rank not in late)
    lines = [line for log in logs if not log.gone for line in current_lines(log)]
    waiters = waiters_for(history, waiting, late)
    return waiters, tuple(sorted(late)), places_of(lines or lines_outside_ranks(history))


def held_up_by(history: History, ranks: list[int], pending: Mapping[int, Call], ending: Ending) -> Finding:
    """These ranks are stuck outside any collective, and the other pending calls wait for them."""
    logs = [history.ranks[rank] for rank in ranks]
    waiting = {rank: call for rank, call in pending.items() if rank not in ranks}
    waiters = waiters_for(history, waiting, ranks)

    other_threads = (entry.stack for rank in waiting for entry in history.ranks[rank].stacks[1:])
    usual = {(frame.file, frame.function) for frame in map(innermost_user_frame, other_threads) if frame}
    lines = [line for log in logs for line in current_lines(log, usual)]
    lines += call_lines(sorted(pending.values(), key=lambda call: call.rank in waiting))

    for log in logs:
        if held := _held_up_by_exception(history, log, pending.get(log.rank), waiters):
            places = places_of([(log.rank, innermost_user_frame(held.raised.stack)), *lines])
            return Finding(Outcome.HANG, held, False, (log.rank,), places, raised=held.raised)
    cause: causes.HoldUpCause = Cause.STALLED_RANK
    if any(rank in pending and pending[rank].op == STORE_WAIT for rank in ranks):
        cause = Cause.STORE_WAIT
    elif all(log.exiting for log in logs):
        cause = Cause.BLOCKED_EXIT
    places = places_of(lines)
    seconds = ending.seconds if ending.reason == "stall" else None
    blocker = blocker_at(history, places[0]) if places and places[0].rank in ranks else None
    evidence = causes.HeldUp(cause, tuple(ranks), seconds, waiters, blocker)
    return Finding(Outcome.HANG, evidence, certain=False, culprits=tuple(ranks), places=places)


def rendezvous(history: History, pending: Mapping[int, Call], ending: Ending) -> Finding:
    """The ranks wait for each other in init_process_group."""
    evidence = causes.RendezvousStalled(
        addresses={rank: call.site.label for rank, call in pending.items()},
        seconds=ending.seconds,
        is_connecting=all(call.state == State.DONE for call in pending.values()),
        missing=history.absent_nodes,
    )
    # A process that is still running the user's code, elsewhere, may be the missing rank. Its parent is not.
    lines: list[Candidate] = [(rank, frame) for rank, frame in lines_outside_ranks(history) if rank >= 0]
    places = places_of(lines + call_lines(pending.values()))
    return Finding(Outcome.HANG, evidence, False, tuple(history.absent or sorted(pending)), places)


def waiters_in(calls: Mapping[int, Call]) -> Waiters:
    return Waiters(tuple(calls), next(iter(calls.values())))


def waiters_for(history: History, calls: Mapping[int, Call], late: Collection[int]) -> Waiters | None:
    """Tell the ranks that wait for the late ones from those further down a chain."""
    missing = {rank: wait_graph.missing_ranks(history, call) for rank, call in calls.items()}
    direct = {
        rank: call for rank, call in calls.items() if not missing[rank] or not missing[rank].isdisjoint(late)
    }
    if not direct:
        return waiters_in(calls) if calls else None
    return waiters_in(direct)._replace(behind=tuple(rank for rank in calls if rank not in direct))


def _held_up_by_exception(
    history: History, log: RankLog, call: Call | None, waiters: Waiters | None
) -> causes.HeldUpByException | None:
    """An exception that is on its way out, held up by a `finally` or a `with`, or that ended an awaited thread."""
    raised = (call and call.handling) or log.unwinding
    if raised and raised.stack and raised.type != "SystemExit" and not frameworks.is_symptom(raised):
        catcher, blocks = raised.stack[0], history.sources.blocks
        tries = {block.header for block in blocks(catcher) if block.catches}
        now = [frame for frame in log.main_stack if frame._replace(line=catcher.line) == catcher]
        in_handler = any(b.kind == "branch" and b.header in tries for frame in now for b in blocks(frame))
        if not in_handler:
            return causes.HeldUpByException(log.rank, raised, ended_a_thread=False, waiters=waiters)
    if log.thread_failure and log.main_stack and log.main_stack[-1].library == "python":
        return causes.HeldUpByException(log.rank, log.thread_failure, ended_a_thread=True, waiters=waiters)
    return None
