"""torch's watchdog aborts a rank whose queued call outlasts its group's timeout. That is a symptom."""

from __future__ import annotations

import math
from dataclasses import replace

from hangproof.judge import waiting
from hangproof.judge.explaining import name_call, places_of
from hangproof.judge.machine import RUN_THE_DOCTOR
from hangproof.model.diagnosis import Diagnosis
from hangproof.model.history import Call, History, RankLog, State
from hangproof.model.verdict import Cause, Outcome
from hangproof.model.wording import name_ranks

_ABORT_SECONDS = 120.0  # after a timeout, the watchdog gives the flight recorder a minute


def victims(history: History) -> list[Call]:
    """For each rank that the watchdog ended, a call that was overdue by then."""
    return [call for log in history.ranks.values() if (call := _overdue(history, log))]


def undo(history: History, ended: list[Call]) -> History:
    """The history just before those ranks were aborted."""
    alive = {call.rank: replace(history.ranks[call.rank], gone=False, exit_code=None) for call in ended}
    return replace(history, ranks={**history.ranks, **alive}) if alive else history


def notes(history: History) -> list[str]:
    if not (ended := victims(history)):
        return []
    who, seconds = name_ranks(call.rank for call in ended), ended[0].operation.timeout
    return [f"torch's watchdog aborted {who} at the group's timeout of {seconds:g} s. That is only a symptom"]


def unexplained(history: History, ended: list[Call]) -> Diagnosis | None:
    """The watchdog ended a rank although its peers had answered all of its calls."""
    pending = waiting.pending_calls(history)
    for call in ended:
        if history.absent or (call.rank in pending and waiting.missing_ranks(history, pending[call.rank])):
            continue
        summary = (
            f"{name_ranks(call.group.members)} agreed on {name_call(call)}, but it or an earlier call "
            f"did not finish in {call.operation.timeout:g} s"
        )
        fix = f"look for a kernel that never ends, check the network, and {RUN_THE_DOCTOR}"
        places = places_of([(call.rank, call.site.user_frame)])
        return Diagnosis(Outcome.HANG, Cause.STALLED_COLLECTIVE, False, summary, places=places, fix=fix)
    return None


def _overdue(history: History, log: RankLog) -> Call | None:
    """A rank that aborts sooner, or had raised, failed by itself: the watchdog also reports CUDA errors."""
    if not log.aborted_at or not log.gone or (log.failure and log.failure.type != "SystemExit"):
        return None
    queued = [call for call in log.calls if call.group.queues]
    unmatched = next((call for call in queued if waiting.missing_ranks(history, call)), None)
    # A call that was answered may have ended long ago, so there the time of the abort has to fit closely.
    for call, slack in [(unmatched, math.inf), *((last, _ABORT_SECONDS) for last in queued[-1:])]:
        is_open = call is not None and call.state <= State.ACCEPTED and call.operation.timeout > 0
        if call and is_open and 0 <= log.aborted_at - call.time - call.operation.timeout <= slack:
            return call
    return None
