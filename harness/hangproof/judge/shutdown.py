"""A watched job is often shut down before it is judged. Undo that, to judge it as it stood."""

from __future__ import annotations

import signal
from dataclasses import replace

from hangproof import frameworks
from hangproof.judge.proofs import wait_graph
from hangproof.ledger import exits
from hangproof.model.ending import Ending
from hangproof.model.history import History, RankLog
from hangproof.model.operations import Raised


def state_before(history: History, ending: Ending, lost_a_node: bool) -> tuple[History, Ending]:
    """The history and the ending without the effects of a launcher that stopped the ranks.

    `lost_a_node` says that hangproof ended one node's ranks, so that those of the others lost their peers.
    """
    if ending.status == 0:
        history = _without_kills_when_done(history)
    logs = history.ranks
    stopped = [log for log in logs.values() if log.stopped_at]
    lost = [
        log for log in logs.values() if lost_a_node and log.failure and frameworks.is_lost_peer(log.failure)
    ]
    others_failed = any(wait_graph.has_failed(log) for log in logs.values() if not log.stopped_at)
    if stopped and not others_failed and ending.status == 0:
        changed = {log.rank: replace(_before_stop(log), gone=True, exit_code=0) for log in stopped}
    else:
        changed = {log.rank: _before_stop(log) for log in (*stopped, *lost)}
        if stopped and ending.reason == "exited" and not others_failed:
            ending = Ending("signal", signal=signal.SIGTERM, status=ending.status)
    return replace(history, ranks={**logs, **changed}), ending


def _without_kills_when_done(history: History) -> History:
    """Ray, for one, kills its workers when it has their results. A shell that hides a real kill reports success too.

    So a rank counts as done only if it had destroyed its group, or if all were killed and none was missed.
    """
    logs = history.ranks.values()
    killed = [log for log in logs if _was_killed(log)]
    if not killed or wait_graph.pending_calls(history) or any(log.waits or log.failed_wait for log in logs):
        return history
    done = {
        log.rank: replace(log, exit_code=0, exiting=True, signals=(), was_killed_when_done=True)
        for log in killed
        if log.has_destroyed_default_group or len(killed) == len(logs) > 1
    }
    return replace(history, ranks={**history.ranks, **done})


def _was_killed(log: RankLog) -> bool:
    """From outside: a segfault or an abort leaves a stack."""
    is_signalled = (log.vanished and not log.stacks) or -(log.exit_code or 0) in exits.STOPS
    return is_signalled and bool(log.formed) and not (log.failure or log.firings or log.stopped_at)


def _before_stop(log: RankLog) -> RankLog:
    """The rank as it was when it was told to stop."""
    failure = log.failure
    if failure and failure.time < log.stopped_at and not frameworks.is_symptom(failure):
        # It had ended by itself, and was only slow to leave.
        was_cut_short = failure.type == "SystemExit" and -(log.exit_code or 0) in exits.STOPS
        return replace(log, signals=(), exit_code=_status_of(failure) if was_cut_short else log.exit_code)
    waits = log.waits or ({log.failed_wait.call.thread: log.failed_wait} if log.failed_wait else {})
    return replace(
        log,
        gone=False,
        exiting=False,
        exit_code=None,
        failure=None,
        failed_wait=None,
        signals=(),
        waits=waits,
    )


def _status_of(asked: Raised) -> int:
    """What Python makes of a SystemExit's argument."""
    try:
        return int(asked.message) & 0xFF
    except ValueError:
        return int(asked.message not in ("", "None", "False"))
