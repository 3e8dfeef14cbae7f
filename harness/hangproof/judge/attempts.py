"""A watched command may form several groups in turn, or be restarted. Choose the one that decides."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from hangproof.judge import aftermath, waiting
from hangproof.judge.diagnose import diagnose
from hangproof.judge.referee import Referee
from hangproof.model.diagnosis import Diagnosis, Ending
from hangproof.model.history import History
from hangproof.model.verdict import Cause, Outcome
from hangproof.model.wording import name_signal

_MAX_NOTES = 3


class Judged(NamedTuple):
    history: History
    diagnosis: Diagnosis


def decide(referees: list[Referee], ending: Ending, backend: str | None, cut_off: bool) -> Judged:
    """`referees` has one for each attempt, oldest first, and at least one."""
    judged = []
    for referee in referees:
        is_last = referee is referees[-1]
        own = ending if is_last or is_running(referee.history) else Ending("exited")
        judged.append(judge(referee, own, backend, cut_off and is_last))
    # A judged history has its stopped ranks back, so it cannot say which attempts still run.
    running = [entry for entry, referee in zip(judged, referees, strict=True) if is_running(referee.history)]
    chosen = _choose(judged, running or judged, ending)
    if ending.status and chosen.diagnosis.outcome in (Outcome.PASS, Outcome.INCONCLUSIVE):
        chosen = Judged(chosen.history, _command_failed(ending.status, chosen.diagnosis))
    notes = [
        f"attempt {number} of {len(judged)} ended as {diagnosis.outcome}: {diagnosis.summary}"
        for number, (history, diagnosis) in enumerate(judged, start=1)
        if history is not chosen.history and diagnosis.outcome != Outcome.PASS
    ]
    return Judged(
        chosen.history, replace(chosen.diagnosis, notes=(*chosen.diagnosis.notes, *notes[-_MAX_NOTES:]))
    )


def judge(referee: Referee, ending: Ending, backend: str | None = None, cut_off: bool = False) -> Judged:
    view, ending = aftermath.before_the_takedown(referee, ending, cut_off)
    if ending.reason in ("signal", "proof"):
        # Nodes that could not see each other may have been in a provable hang when they were stopped.
        proven = diagnose(view, Ending("proof"), backend) if is_provable(view) else None
        if proven and (ending.reason == "proof" or proven.outcome in (Outcome.HANG, Outcome.DESYNC)):
            return Judged(view.history, proven)
        if ending.reason == "proof":  # of another attempt
            ending = Ending("unknown" if is_running(view.history) else "exited")
    return Judged(view.history, diagnose(view, ending, backend))


def is_running(history: History) -> bool:
    return any(log.running for log in history.ranks.values())


def is_provable(referee: Referee) -> bool:
    complete = not any(log.gap for log in referee.history.ranks.values())
    return complete and bool(referee.mismatches() or waiting.endless_waits(referee.history))


def is_unnoticed(judged: Judged) -> bool:
    """A finding that made no rank fail, so that the launcher neither stopped nor restarted the job for it."""
    failed = any(waiting.has_failed(log) or log.stopped_at for log in judged.history.ranks.values())
    return judged.diagnosis.outcome in (Outcome.HANG, Outcome.DESYNC) and not failed


def _choose(judged: list[Judged], running: list[Judged], ending: Ending) -> Judged:
    if ending.reason != "exited":
        return max(
            reversed(running), key=lambda entry: (entry.diagnosis.certain, any(entry.history.open_waits()))
        )
    failed = [
        entry for entry in judged if entry.diagnosis.outcome not in (Outcome.PASS, Outcome.INCONCLUSIVE)
    ]
    if unnoticed := [entry for entry in failed if is_unnoticed(entry)]:
        return unnoticed[0]
    if failed and (ending.status or failed[-1] is judged[-1]):
        return failed[-1]
    since = judged[judged.index(failed[-1]) + 1 :] if failed else judged
    return max(reversed(since), key=lambda entry: len(entry.history.ranks))


def _command_failed(status: int, ranks: Diagnosis) -> Diagnosis:
    how = f"died of {name_signal(-status)}" if status < 0 else f"exited with status {status}"
    cause = Cause.KILLED if status < 0 else Cause.EXIT_STATUS
    return Diagnosis(Outcome.CRASH, cause, True, f"the command {how}", notes=(ranks.summary, *ranks.notes))
