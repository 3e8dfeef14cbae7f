"""The order in which the rules are tried on one attempt."""

from __future__ import annotations

from dataclasses import replace

from hangproof import frameworks
from hangproof.judge import batches, deadlocks, failures, finished, nccl_startup, stalls, watchdog
from hangproof.judge.blame import divergence
from hangproof.judge.blame.finding import finding_of
from hangproof.judge.places import call_lines, current_lines, lines_outside_ranks, places_of
from hangproof.judge.proofs import device_waits, matching, stream_replay, wait_graph
from hangproof.judge.proofs.matching import Mismatch
from hangproof.model import causes, notes
from hangproof.model.causes import Cause
from hangproof.model.ending import Ending
from hangproof.model.findings import Finding
from hangproof.model.history import Call, History
from hangproof.model.verdict import Outcome

_MOST_LAST_WAITS = 4


def diagnose(history: History, ending: Ending, backend: str | None = None) -> Finding:
    """Say how an attempt ended, and why. `backend` is the one that the job was asked to use."""
    if ending.reason == "spinning":
        return stalls.as_spinning(diagnose(history, ending._replace(reason="stall"), backend))
    found = (
        _interrupted(history, ending)
        or _mismatched(history, ending)
        or _failed_or_stuck(history, ending)
        or finished.diagnose(history, backend)
    )
    if found.outcome == Outcome.HANG and found.certain and device_waits.may_run_on(history):
        found = replace(found, certain=False)
    found = found.with_notes(*watchdog.notes(history), *ledger_gaps(history))
    if history.absent and found.cause not in (Cause.MISSING_RECORD, Cause.RENDEZVOUS):
        return found.with_notes(notes.NoRecord(history.absent_nodes))
    return found


def is_provable(history: History, with_entered_calls: bool = False) -> bool:
    """Whether the calls alone show that the job is broken."""
    return history.is_complete and bool(
        matching.mismatches(history)
        or wait_graph.endless_waits(history)
        or (with_entered_calls and matching.mismatch_in_entered_calls(history))
    )


def ledger_gaps(history: History) -> list[notes.LedgerGap]:
    ranks: dict[str, list[int]] = {}
    for log in history.ranks.values():
        if log.gap:
            ranks.setdefault(log.gap, []).append(log.rank)
    return [notes.LedgerGap(tuple(alike), reason) for reason, alike in ranks.items()]


def last_waits(history: History) -> list[notes.LastWait]:
    """Who was waiting for whom where a record stops. The job may have been healthy, so this is no finding."""
    alike: dict[object, dict[int, Call]] = {}
    for rank, call in wait_graph.pending_calls(history).items():
        if missing := wait_graph.missing_ranks(history, call):
            what = (call.op, call.site.label, frameworks.hidden_call(call.site.stack), frozenset(missing))
            alike.setdefault(what, {})[rank] = call
    waiters = [stalls.waiters_in(calls) for calls in alike.values()][:_MOST_LAST_WAITS]
    return [notes.LastWait(each, tuple(wait_graph.missing_ranks(history, each.call))) for each in waiters]


def _interrupted(history: History, ending: Ending) -> Finding | None:
    if ending.reason != "signal":
        return None
    lines = [line for log in history.ranks.values() for line in current_lines(log)[:1]]
    places = places_of(lines or lines_outside_ranks(history))
    return Finding(Outcome.INTERRUPTED, causes.Signalled(None, ending.signal), certain=True, places=places)


def _mismatched(history: History, ending: Ending) -> Finding | None:
    if not history.is_complete:
        return None
    mismatch = next(iter(matching.mismatches(history)), None)
    if mismatch is None and ending.reason in ("proof", "stall", "timeout"):
        mismatch = matching.mismatch_in_entered_calls(history)
    if mismatch is None or _follows_a_failure(history, mismatch):
        return None
    exited = [rank for rank, log in history.ranks.items() if log.gone and not wait_graph.has_failed(log)]
    found = divergence.trace(history, mismatch.one, mismatch.other.rank, dict.fromkeys(exited))
    aborted = any(map(wait_graph.has_failed, history.ranks.values()))
    hangs = mismatch.blocks or (not aborted and matching.leads_to_deadlock(history, mismatch))
    return finding_of(*found, Outcome.HANG if hangs else Outcome.DESYNC, certain=True)


def _follows_a_failure(history: History, mismatch: Mismatch) -> bool:
    """Whether a teardown or a handler made the call, after its rank had failed, lost a peer or been stopped."""
    logs = [(history.ranks[call.rank], call) for call in (mismatch.one, mismatch.other)]
    return any(
        (log.failure and wait_graph.has_failed(log) and log.failure.time <= call.time)
        or (call.handling and frameworks.is_lost_peer(call.handling))
        or 0 < log.stopped_at <= call.time
        for log, call in logs
    )


def _failed_or_stuck(history: History, ending: Ending) -> Finding | None:
    """None if every rank exited normally."""
    overdue = watchdog.overdue_calls(history)
    unconnected = batches.diagnose(history) if ending.reason == "stall" else None
    history = stream_replay.as_devices_see_it(watchdog.before_abort(history, overdue))
    if overdue:
        ending = Ending("stall", min(call.operation.timeout for call in overdue))
    return (
        nccl_startup.shared_device(history, ending)
        or _oversized_send(history, ending)
        or failures.exited_on_signal(history)
        or failures.crash(history, own_fault=True)
        or failures.lost_node(history)
        or unconnected
        or nccl_startup.first_collective(history, ending)
        or watchdog.unexplained(history, overdue)
        or _deadlocked(history, ending)
        or _crashed_for_a_peer(history, ending)
        or _still_running(history, ending)
    )


def _oversized_send(history: History, ending: Ending) -> Finding | None:
    """gloo aborts on a send that does not fit its recv, and NCCL stalls."""
    if history.oversized is None:
        return None
    send, recv = history.oversized
    if not failures.failed_ranks(history, own_fault=True) and not (
        send.group.queues and ending.reason == "stall"
    ):
        return None
    culprits, places = tuple(sorted((send.rank, recv.rank))), places_of(call_lines((send, recv)))
    return Finding(Outcome.DESYNC, causes.OversizedSend(send, recv), True, culprits, places)


def _deadlocked(history: History, ending: Ending) -> Finding | None:
    if not history.is_complete:
        return None
    if ending.reason in ("waiting", "timeout", "unknown") and not wait_graph.endless_waits(history):
        return None  # the ranks that wait may only be ahead of the others
    if ending.reason == "exited" and not failures.failed_ranks(history, own_fault=False):
        return None
    return deadlocks.diagnose(history, ending)


def _crashed_for_a_peer(history: History, ending: Ending) -> Finding | None:
    raised = [log.failure for log in history.ranks.values() if log.failure]
    if ending.reason == "unknown" and raised and all(map(frameworks.is_lost_peer, raised)):
        return None  # the ranks are killed with their supervisor, and the last may see the first go
    found = failures.crash(history, own_fault=False)
    return found and replace(found, certain=not history.absent)


def _still_running(history: History, ending: Ending) -> Finding | None:
    if ending.reason == "exited":
        return None
    if ending.reason == "waiting":
        return stalls.kept_waiting(history, ending)
    if ending.reason == "timeout":
        return stalls.timed_out(history, ending)
    if ending.reason == "unknown":
        places = places_of(line for log in history.ranks.values() for line in current_lines(log))
        return Finding(Outcome.INCONCLUSIVE, causes.NoEnding(), certain=False, places=places)
    return stalls.diagnose(history, ending)
