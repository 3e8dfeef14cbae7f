"""torch's watchdog aborts a rank whose queued call outlasts its group's timeout. That is a symptom."""

from __future__ import annotations

import math
from dataclasses import replace

from hangproof.judge.places import call_lines, places_of
from hangproof.judge.proofs import wait_graph
from hangproof.model import causes
from hangproof.model.findings import Finding
from hangproof.model.history import Call, History, RankLog, State
from hangproof.model.notes import WatchdogAborted
from hangproof.model.verdict import Outcome

_ABORT_SECONDS = 120.0  # after a timeout, the watchdog gives the flight recorder a minute


def overdue_calls(history: History) -> list[Call]:
    """For each rank that the watchdog ended, a call that was overdue by then."""
    return [call for log in history.ranks.values() if (call := _overdue(history, log))]


def before_abort(history: History, ended: list[Call]) -> History:
    """The history just before those ranks were aborted."""
    alive = {call.rank: replace(history.ranks[call.rank], gone=False, exit_code=None) for call in ended}
    return replace(history, ranks={**history.ranks, **alive}) if alive else history


def notes(history: History) -> list[WatchdogAborted]:
    ended = overdue_calls(history)
    return [WatchdogAborted(tuple(call.rank for call in ended), ended[0].operation.timeout)] if ended else []


def unexplained(history: History, ended: list[Call]) -> Finding | None:
    """The watchdog ended a rank although its peers had answered all of its calls."""
    pending = wait_graph.pending_calls(history)
    for call in ended:
        if history.absent or (call.rank in pending and wait_graph.missing_ranks(history, pending[call.rank])):
            continue
        places = places_of(call_lines([call]))
        return Finding(Outcome.HANG, causes.WatchdogTimeout(call), certain=False, places=places)
    return None


def _overdue(history: History, log: RankLog) -> Call | None:
    """The call that the watchdog ended this rank for, if it did."""
    # A rank that aborts sooner, or had raised, failed by itself: the watchdog also reports CUDA errors.
    if not log.aborted_at or not log.gone or (log.failure and log.failure.type != "SystemExit"):
        return None
    queued = [call for call in log.calls if call.group.queues]
    unmatched = next((call for call in queued if wait_graph.missing_ranks(history, call)), None)
    # A call that was answered may have ended long ago, so there the time of the abort has to fit closely.
    for call, slack in [(unmatched, math.inf), *((last, _ABORT_SECONDS) for last in queued[-1:])]:
        is_open = call is not None and call.state <= State.ACCEPTED and call.operation.timeout > 0
        if call and is_open and 0 <= log.aborted_at - call.time - call.operation.timeout <= slack:
            return call
    return None
