"""torch's watchdog aborts a rank whose queued call outlasts its group's timeout. That is a symptom.

It may abort the communicator first. The call then ends as if it had worked, and for a moment the rank runs on:
out of its barrier, into an exception, or to its exit.
"""

from __future__ import annotations

import math
from dataclasses import replace

from hangproof.judge.places import call_lines, places_of
from hangproof.judge.proofs import wait_graph
from hangproof.model import causes
from hangproof.model.findings import Finding
from hangproof.model.history import Call, History, RankLog, State, Wait
from hangproof.model.notes import WatchdogAborted
from hangproof.model.verdict import Outcome

_ABORT_SECONDS = 120.0  # after a timeout, the watchdog gives the flight recorder a minute


def overdue_calls(history: History) -> list[Call]:
    """For each rank that the watchdog ended, a call that was overdue by then."""
    return [call for log in history.ranks.values() if (call := _overdue(history, log))]


def before_abort(history: History, ended: list[Call]) -> History:
    """The history just before those ranks were aborted."""
    alive = {call.rank: _still_in(history, call) for call in ended}
    return replace(history, ranks={**history.ranks, **alive}) if alive else history


def _still_in(history: History, call: Call) -> RankLog:
    log = history.ranks[call.rank]
    waits = {call.thread: Wait(call, call.site, 0.0)} if call.state == State.DONE else log.waits
    return replace(log, gone=False, exit_code=None, exiting=False, failure=None, destroyed=set(), waits=waits)


def notes(history: History) -> list[WatchdogAborted]:
    ended = overdue_calls(history)
    return [WatchdogAborted(tuple(call.rank for call in ended), ended[0].operation.timeout)] if ended else []


def unexplained(history: History, ended: list[Call]) -> Finding | None:
    """The watchdog ended a rank although its peers had answered all of its calls."""
    pending = wait_graph.pending_calls(history) if ended else {}
    for call in ended:
        if history.absent or (call.rank in pending and wait_graph.missing_ranks(history, pending[call.rank])):
            continue
        places = places_of(call_lines([call]))
        return Finding(Outcome.HANG, causes.WatchdogTimeout(call), certain=False, places=places)
    return None


def _overdue(history: History, log: RankLog) -> Call | None:
    """The call that the watchdog ended this rank for, if it did."""
    if not log.aborted_at or not log.gone:
        return None
    # A rank that aborts or raises before the timeout failed by itself: the watchdog also reports CUDA errors.
    failure = log.failure if log.failure and log.failure.type != "SystemExit" else None
    queued = [call for call in log.calls if call.group.queues]
    unmatched = next((call for call in queued if wait_graph.missing_ranks(history, call)), None)
    ended_at = failure.time if failure else log.aborted_at
    if unmatched and unmatched.state <= State.DONE and _is_after_timeout(unmatched, ended_at, math.inf):
        return unmatched
    # A call that was answered may have ended long ago, so there the time of the abort has to fit closely.
    last = queued[-1] if queued and not failure and queued[-1].state <= State.ACCEPTED else None
    return last if last and _is_after_timeout(last, log.aborted_at, _ABORT_SECONDS) else None


def _is_after_timeout(call: Call, time: float, slack: float) -> bool:
    return call.operation.timeout > 0 and 0 <= time - call.time - call.operation.timeout <= slack
