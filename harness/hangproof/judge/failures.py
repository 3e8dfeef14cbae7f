"""Ranks that raised, died or were interrupted."""

from __future__ import annotations

import signal

from hangproof.judge import waiting
from hangproof.judge.explaining import name_exception, places_of
from hangproof.model.diagnosis import Diagnosis
from hangproof.model.frames import innermost_user_frame, user_frames
from hangproof.model.history import History, RankLog
from hangproof.model.verdict import Cause, Outcome
from hangproof.model.wording import name_ranks, name_signal


def failed_ranks(history: History, own_fault: bool) -> list[RankLog]:
    """Failed ranks, the first first: those that failed by themselves, or those that a peer brought down."""
    failed = [log for log in history.ranks.values() if waiting.has_failed(log)]
    chosen = [log for log in failed if waiting.failed_for_a_peer(history, log) != own_fault]
    # A rank that died without a word cannot have been reacting to one that raised.
    return sorted(chosen, key=lambda log: log.failure.time if log.failure else 0.0)


def crash(failed: list[RankLog]) -> Diagnosis:
    first = failed[0]
    alike = [log.rank for log in failed if _manner(log) == _manner(first)]
    who, raised, code = name_ranks(alike), first.failure, first.exit_code or 0
    if raised and raised.type != "SystemExit":
        cause, summary, fix = Cause.EXCEPTION, f"{who} raised {name_exception(raised)}", ""
    elif code < 0 or first.vanished:
        cause, summary = Cause.KILLED, f"{who} died of {name_signal(-code) if code else 'a signal'}"
        unexplained = code == -signal.SIGKILL or (first.vanished and not first.main_stack)
        fix = "if nobody sent it, look for the out-of-memory killer in `dmesg`." if unexplained else ""
    else:
        cause, summary, fix = Cause.EXIT_STATUS, f"{who} exited with status {code}", ""
    stack = raised.stack + user_frames(raised.origin)[-1:] if raised else first.main_stack
    places = places_of((first.rank, frame) for frame in reversed(user_frames(stack)))
    shown = raised if cause == Cause.EXCEPTION else None
    return Diagnosis(Outcome.CRASH, cause, True, summary, tuple(sorted(alike)), places, fix=fix, raised=shown)


def interrupted_by_own_handler(history: History) -> Diagnosis | None:
    """A rank that handled a signal and then left through `exit` did not finish, whatever its status."""
    logs = [log for log in history.ranks.values() if _left_on_signal(log)]
    if not logs:
        return None
    summary = f"{name_ranks(log.rank for log in logs)} got {name_signal(logs[0].signals[0])} and exited early"
    places = places_of((log.rank, innermost_user_frame(log.failure.stack)) for log in logs if log.failure)
    return Diagnosis(
        Outcome.INTERRUPTED, Cause.SIGNAL, True, summary, tuple(log.rank for log in logs), places
    )


def _left_on_signal(log: RankLog) -> bool:
    if log.failure is None:
        return bool(log.signals) and log.exit_code == 0 and not log.exiting  # through os._exit
    return bool(log.signals) and log.failure.type in ("SystemExit", "KeyboardInterrupt")


def _manner(log: RankLog) -> object:
    if log.failure is None:
        return log.exit_code
    status = log.exit_code if log.failure.type == "SystemExit" else None
    return log.failure.type, innermost_user_frame(log.failure.stack), status
