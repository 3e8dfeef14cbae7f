"""The order in which the rules are tried."""

from __future__ import annotations

from dataclasses import replace

from hangproof import frameworks
from hangproof.judge import blame, divergence, failures, machine, queues, stalls, stuck, waiting, watchdog
from hangproof.judge.explaining import argument, explain, name_call, places_of
from hangproof.judge.matching import Mismatch
from hangproof.judge.referee import Referee
from hangproof.model.diagnosis import Diagnosis, Ending, Slot
from hangproof.model.history import History, State
from hangproof.model.operations import FORMING_OPS
from hangproof.model.verdict import Cause, Outcome
from hangproof.model.wording import count_of, name_ranks, name_signal


def diagnose(referee: Referee, ending: Ending, backend: str | None = None) -> Diagnosis:
    """`backend` is the one that the job was asked to use."""
    history = referee.history
    gaps = name_gaps(history)
    found = _interrupted(history, ending) or _failed(referee, ending, not gaps) or _finished(referee, backend)
    found = replace(found, notes=(*found.notes, *watchdog.notes(history)))
    if history.absent and found.cause not in (Cause.MISSING_RECORD, Cause.RENDEZVOUS):
        gaps.append(f"there is no record of {stalls.missing(history)}")
    return replace(found, notes=(*found.notes, *gaps))


def observed_backends(history: History) -> list[str]:
    used = {backend for log in history.ranks.values() for backend in log.used if backend}
    return sorted(used or {backend for log in history.ranks.values() for backend in log.formed})


def name_gaps(history: History) -> list[str]:
    return [
        f"{name_ranks(rank for rank, log in history.ranks.items() if log.gap == gap)} could not be judged: {gap}"
        for gap in dict.fromkeys(log.gap for log in history.ranks.values() if log.gap)
    ]


def _interrupted(history: History, ending: Ending) -> Diagnosis | None:
    if ending.reason != "signal":
        return None
    summary = f"the job was interrupted by {name_signal(ending.signal)}"
    lines = [(log.rank, frame) for log in history.ranks.values() for frame in stalls.where(log)[:1]]
    places = places_of(lines or stalls.outside(history))
    return Diagnosis(Outcome.INTERRUPTED, Cause.SIGNAL, True, summary, places=places)


def _failed(referee: Referee, ending: Ending, complete: bool) -> Diagnosis | None:
    mismatch = next(iter(referee.mismatches()), None) if complete else None
    if mismatch and not _follows_a_failure(referee.history, mismatch):
        return _mismatched(referee, mismatch)
    victims = watchdog.victims(referee.history)
    history = queues.as_the_devices_see_it(watchdog.undo(referee.history, victims))
    if victims:
        ending = Ending("stall", min(call.operation.timeout for call in victims))
    own_faults = failures.failed_ranks(history, own_fault=True)
    brought_down = failures.failed_ranks(history, own_fault=False)
    if shared := machine.shared_device(history, ending):
        return shared
    if history.oversized and (own_faults or (history.oversized[0].group.queues and ending.reason == "stall")):
        return _oversized(history)
    if interrupted := failures.interrupted_by_own_handler(history):
        return interrupted
    if own_faults:
        return failures.crash(own_faults)
    if stalled := machine.first_collective(history, ending) or watchdog.unexplained(history, victims):
        return stalled
    judged = complete and (
        ending.reason not in ("timeout", "unknown") or bool(waiting.endless_waits(history))
    )
    if (
        judged
        and (brought_down or ending.reason != "exited")
        and (found := stuck.diagnose_waits(history, ending))
    ):
        return found
    if brought_down:
        return replace(failures.crash(brought_down), certain=not history.absent)
    if ending.reason == "timeout":
        return _timed_out(history, ending)
    if ending.reason == "unknown":
        summary = "the record has no ending: the job is still running, or hangproof was killed"
        places = places_of((log.rank, frame) for log in history.ranks.values() for frame in stalls.where(log))
        return Diagnosis(Outcome.INCONCLUSIVE, Cause.MISSING_RECORD, False, summary, places=places)
    return None if ending.reason == "exited" else stalls.diagnose_stall(history, ending)


def _follows_a_failure(history: History, mismatch: Mismatch) -> bool:
    """A collective in a teardown or a handler, after the rank had failed, lost a peer or been told to stop."""
    logs = [(history.ranks[call.rank], call) for call in (mismatch.one, mismatch.other)]
    return any(
        (log.failure and waiting.has_failed(log) and log.failure.time <= call.time)
        or (call.handling and frameworks.is_lost_peer(call.handling))
        or 0 < log.stopped_at <= call.time
        for log, call in logs
    )


def _mismatched(referee: Referee, mismatch: Mismatch) -> Diagnosis:
    history = referee.history
    gone = dict.fromkeys(
        rank for rank, log in history.ranks.items() if log.gone and not waiting.has_failed(log)
    )
    found = divergence.trace(history, mismatch.one, mismatch.other.rank, gone)
    aborted = any(waiting.has_failed(log) for log in history.ranks.values())
    hangs = mismatch.blocks or (referee.is_blocked_by(mismatch) and not aborted)
    return explain(found.blame, found.slot, Outcome.HANG if hangs else Outcome.DESYNC, certain=True)


def _oversized(history: History) -> Diagnosis:
    assert history.oversized
    send, recv = history.oversized
    return Diagnosis(
        Outcome.DESYNC,
        Cause.ARGUMENT_MISMATCH,
        True,
        f"rank {send.rank} sent {argument(send, 'size')} of {send.operation.dtype}, "
        f"but rank {recv.rank} had room for {recv.count} of {recv.operation.dtype}",
        tuple(sorted((send.rank, recv.rank))),
        places_of((call.rank, call.site.user_frame) for call in (send, recv)),
        fix="send the size first, and receive into a tensor of that size and dtype.",
    )


def _timed_out(history: History, ending: Ending) -> Diagnosis:
    pending = waiting.pending_calls(history)
    waiters = {rank: call for rank, call in pending.items() if waiting.missing_ranks(history, call)}
    late = {
        peer for call in waiters.values() for peer in waiting.missing_ranks(history, call)
    } - waiters.keys()
    summary = f"the job was still running at its limit of {ending.seconds:g} s"
    if late:
        call = next(iter(waiters.values()))
        summary += f", with {name_ranks(waiters)} waiting in {name_call(call)} for {name_ranks(late)}"
    logs = sorted(history.ranks.values(), key=lambda log: log.rank not in late)
    lines = [(log.rank, frame) for log in logs for frame in stalls.where(log) if not log.gone]
    places = places_of(lines or stalls.outside(history))
    fix = "if the job is only slow, raise the timeout."
    return Diagnosis(Outcome.TIMEOUT, Cause.TIME_LIMIT, False, summary, tuple(sorted(late)), places, fix=fix)


def _finished(referee: Referee, backend: str | None) -> Diagnosis:
    history = referee.history
    if unrecorded := [log.rank for log in history.ranks.values() if log.gap]:
        summary = f"nothing failed, but the record of {name_ranks(unrecorded)} is incomplete"
        return Diagnosis(Outcome.INCONCLUSIVE, Cause.MISSING_RECORD, False, summary)
    if swap := referee.first_swap():
        call, answer = swap
        one, other = divergence.camps(history, call, answer, answer.rank, {})
        swapped = blame.even(Cause.REORDERED_COLLECTIVES, one, other)
        return explain(swapped, Slot(call.group, call.index), Outcome.DESYNC, certain=False)
    if abandoned := stuck.diagnose_abandoned(history):
        return abandoned
    if swallowed := _cut_short(history):
        return explain(swallowed.blame, swallowed.slot, Outcome.DESYNC, certain=False)
    if history.absent and any(log.formed for log in history.ranks.values()):
        summary = f"nothing failed, but there is no record of {stalls.missing(history)}"
        return Diagnosis(
            Outcome.INCONCLUSIVE, Cause.MISSING_RECORD, False, summary, fix=stalls.FIND_THE_FOLDERS
        )
    if not history.ranks:
        summary = "the command started no rank, so nothing was tested"
        return Diagnosis(Outcome.INCONCLUSIVE, Cause.NO_PROCESS_GROUP, True, summary)
    if alone := [log.rank for log in history.ranks.values() if not log.formed]:
        summary = f"{name_ranks(alone)} never formed a process group, so nothing was tested"
        fix = "call torch.distributed.init_process_group(), or choose a distributed strategy."
        return Diagnosis(Outcome.INCONCLUSIVE, Cause.NO_PROCESS_GROUP, True, summary, fix=fix)
    if len(history.ranks) > 1 and {len(group.members) for group in history.made} == {1}:
        summary = "each rank formed a process group of its own, so nothing was tested"
        fix = "take the rank and the world size from the environment."
        return Diagnosis(Outcome.INCONCLUSIVE, Cause.NO_PROCESS_GROUP, True, summary, fix=fix)
    used = observed_backends(history)
    if backend and backend not in used:
        summary = f"the job was asked to use {backend}, but used {' and '.join(used)}"
        fix = "choose the backend from os.environ['HANGPROOF_BACKEND']."
        return Diagnosis(Outcome.INCONCLUSIVE, Cause.WRONG_BACKEND, True, summary, fix=fix)
    collectives = max(log.collectives for log in history.ranks.values())
    summary = (
        f"{count_of(len(history.ranks), 'rank')} finished on {' and '.join(used)}, "
        f"after {count_of(collectives, 'collective')}"
    )
    return Diagnosis(Outcome.PASS, None, True, summary, notes=tuple(_loose_ends(history)))


def _cut_short(history: History) -> divergence.Divergence | None:
    """One rank swallowed an exception and left, and the others swallowed the lost connection."""
    for log in history.ranks.values():
        call = log.failed_wait and log.failed_wait.call
        if call and call.takes_slot and (left := history.yet_to_call(call) - {log.rank}):
            found = divergence.trace(history, call, min(left), dict.fromkeys(left))
            if found.blame.swallowed:
                return found
    return None


def _loose_ends(history: History) -> list[str]:
    notes = []
    for log in history.ranks.values():
        notes += [f"rank {log.rank} handled {name_signal(number)} and went on" for number in log.signals]
        never_waited = (
            c for c in log.calls if c.takes_slot and c.state == State.ACCEPTED and c.op not in FORMING_OPS
        )
        if call := next((call for call in never_waited if history.yet_to_call(call)), None):
            peers = name_ranks(history.yet_to_call(call))
            notes.append(
                f"rank {log.rank} started a {call.op} that {peers} never called, and did not wait for it"
            )
    return notes
