"""Every rank has exited normally. Did they agree, and did the run show anything?"""

from __future__ import annotations

from collections.abc import Iterator

from hangproof.judge import deadlocks
from hangproof.judge.blame import alignment, divergence, rules
from hangproof.judge.blame.finding import finding_of
from hangproof.model import causes, notes
from hangproof.model.causes import Cause
from hangproof.model.findings import Finding
from hangproof.model.history import History, Position, State
from hangproof.model.operations import FORMING_OPS
from hangproof.model.verdict import Outcome


def diagnose(history: History, backend: str | None) -> Finding:
    if incomplete := tuple(log.rank for log in history.ranks.values() if log.gap):
        return Finding(Outcome.INCONCLUSIVE, causes.IncompleteLedgers(incomplete), certain=False)
    return (
        _reordered(history)
        or deadlocks.abandoned_call(history)
        or _cut_short(history)
        or _tested_nothing(history, backend)
        or _passed(history)
    )


def _reordered(history: History) -> Finding | None:
    """Calls that matched, but were paired in the wrong order."""
    swap = alignment.first_swap(history)
    if swap is None:
        return None
    call, other_call = swap
    sets = divergence.split_ranks(history, call, other_call, other_call.rank, {})
    blame = rules.minority_or_both(Cause.REORDERED_COLLECTIVES, *sets)
    return finding_of(blame, Position(call.group, call.seq), Outcome.DESYNC, certain=False)


def _cut_short(history: History) -> Finding | None:
    """One rank swallowed an exception and left, and the others swallowed the lost connection."""
    for log in history.ranks.values():
        call = log.failed_wait and log.failed_wait.call
        if call and call.is_collective and (left := history.yet_to_call(call) - {log.rank}):
            found = divergence.trace(history, call, min(left), dict.fromkeys(left))
            if found.blame.swallowed:
                return finding_of(*found, Outcome.DESYNC, certain=False)
    return None


def _tested_nothing(history: History, backend: str | None) -> Finding | None:
    logs = history.ranks.values()
    if history.absent and any(log.formed for log in logs):
        return Finding(Outcome.INCONCLUSIVE, causes.UnrecordedRanks(history.absent_nodes), certain=False)
    alone = tuple(log.rank for log in logs if not log.formed)
    if alone or not logs:
        return Finding(Outcome.INCONCLUSIVE, causes.NoProcessGroup(alone), certain=True)
    if len(logs) > 1 and {len(group.members) for group in history.next_seq} == {1}:
        return Finding(Outcome.INCONCLUSIVE, causes.GroupsOfOne(), certain=True)
    if backend and backend not in history.backends:
        return Finding(
            Outcome.INCONCLUSIVE, causes.WrongBackend(backend, tuple(history.backends)), certain=True
        )
    return None


def _passed(history: History) -> Finding:
    collectives = max(log.collectives for log in history.ranks.values())
    evidence = causes.Passed(len(history.ranks), tuple(history.backends), collectives)
    return Finding(Outcome.PASS, evidence, certain=True, notes=tuple(_loose_ends(history)))


def _loose_ends(history: History) -> Iterator[notes.Note]:
    for log in history.ranks.values():
        yield from (notes.HandledSignal(log.rank, number) for number in log.signals)
        for call in log.calls:
            is_open = call.state == State.ACCEPTED and call.is_collective and call.op not in FORMING_OPS
            if is_open and (missing := history.yet_to_call(call)):
                yield notes.NeverWaitedFor(call, tuple(missing))
                break
