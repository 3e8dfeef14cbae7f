"""A watched command may form several groups in turn, or be restarted. Choose the attempt that decides."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from hangproof.judge import shutdown
from hangproof.judge.diagnose import diagnose, is_provable
from hangproof.judge.proofs import wait_graph
from hangproof.model import causes, notes
from hangproof.model.ending import Ending
from hangproof.model.findings import Finding
from hangproof.model.history import History
from hangproof.model.operations import HAND_BUILT
from hangproof.model.verdict import Outcome

_MOST_OTHER_ATTEMPTS = 3
_NOTHING_FAILED = (Outcome.PASS, Outcome.INCONCLUSIVE)


class Judged(NamedTuple):
    history: History  # as it stood before the job was shut down
    finding: Finding


def decide(attempts: Sequence[History], ending: Ending, backend: str | None, lost_a_node: bool) -> Judged:
    """Judge a job by its attempts, oldest first. `lost_a_node` says that hangproof ended one node's ranks."""
    judged = []
    for history in attempts:
        is_last = history is attempts[-1]
        own_ending = ending if is_last or history.is_running else Ending("exited")
        judged.append(judge(history, own_ending, backend, lost_a_node and is_last))
    # A judged history has its stopped ranks back, so it cannot say which attempts still run.
    running = [entry for entry, history in zip(judged, attempts, strict=True) if history.is_running]
    history, found = _most_stuck(running or judged) if ending.reason != "exited" else _final(judged, ending)
    if ending.status and found.outcome in _NOTHING_FAILED:
        found = _command_failed(ending.status, found)
    others = [
        notes.OtherAttempt(number, len(judged), other.finding.outcome, other.finding.evidence)
        for number, other in enumerate(judged, start=1)
        if other.history is not history and other.finding.outcome != Outcome.PASS
    ]
    return Judged(history, found.with_notes(*others[-_MOST_OTHER_ATTEMPTS:]))


def judge(history: History, ending: Ending, backend: str | None = None, lost_a_node: bool = False) -> Judged:
    """Judge one attempt, as it stood before its launcher stopped it."""
    ending = next((log.ended_for for log in history.ranks.values() if log.ended_for), ending)
    history, ending = shutdown.state_before(history, ending, lost_a_node)
    # Nodes that could not see each other may have been in a provable hang when they were stopped.
    has_lasted = ending.reason == "proof"  # the supervisor has waited for a call to be rejected
    if ending.reason in ("signal", "proof") and is_provable(history, with_entered_calls=has_lasted):
        proven = diagnose(history, Ending("proof"), backend)
        if ending.reason == "proof" or proven.outcome in (Outcome.HANG, Outcome.DESYNC):
            return Judged(history, proven)
    if ending.reason == "proof":  # of another attempt
        ending = Ending("unknown" if history.is_running else "exited")
    return Judged(history, diagnose(history, ending, backend))


def went_unnoticed(judged: Judged) -> bool:
    """Whether the finding made no rank fail, so that the launcher neither stopped nor restarted the job for it."""
    failed = any(wait_graph.has_failed(log) or log.stopped_at for log in judged.history.ranks.values())
    return judged.finding.outcome in (Outcome.HANG, Outcome.DESYNC) and not failed


def _most_stuck(judged: list[Judged]) -> Judged:
    return max(reversed(judged), key=lambda entry: (entry.finding.certain, any(entry.history.open_waits())))


def _final(judged: list[Judged], ending: Ending) -> Judged:
    """Of a job that ended by itself: a failure, unless the launcher got over it with a restart."""
    failed = [entry for entry in judged if entry.finding.outcome not in _NOTHING_FAILED]
    if unnoticed := [entry for entry in failed if went_unnoticed(entry)]:
        return unnoticed[0]
    if failed and (ending.status or failed[-1] is judged[-1]):
        return failed[-1]
    since = judged[judged.index(failed[-1]) + 1 :] if failed else judged
    return max(reversed(since), key=lambda entry: (not _is_a_guest(entry.history), len(entry.history.ranks)))


def _is_a_guest(history: History) -> bool:
    """Whether its ranks only built a group by hand with others, which count as the ranks of another attempt."""
    are_hand_built = {group.name.startswith(HAND_BUILT) for group in history.next_seq}
    return bool(history.absent) and are_hand_built == {True}


def _command_failed(status: int, of_ranks: Finding) -> Finding:
    evidence = causes.Killed(None, -status) if status < 0 else causes.ExitedWithStatus(None, status)
    found = Finding(Outcome.CRASH, evidence, certain=True)
    return found.with_notes(notes.AlsoFound(of_ranks.evidence), *of_ranks.notes)
