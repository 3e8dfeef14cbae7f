"""Every rank has exited normally. Did they agree, and did the run show anything?"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from hangproof.judge import deadlocks
from hangproof.judge.blame import alignment, divergence, forks, rules
from hangproof.judge.blame.finding import finding_of
from hangproof.model import causes, notes
from hangproof.model.causes import Cause
from hangproof.model.findings import Finding
from hangproof.model.history import Call, History, Position, State
from hangproof.model.verdict import Outcome


def diagnose(history: History, backend: str | None) -> Finding:
    if incomplete := tuple(log.rank for log in history.ranks.values() if log.gap):
        return Finding(Outcome.INCONCLUSIVE, causes.IncompleteLedgers(incomplete), certain=False)
    return (
        _reordered(history)
        or deadlocks.abandoned_call(history)
        or _unanswered(history)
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
    blame = replace(rules.minority_or_both(Cause.REORDERED_COLLECTIVES, *sets), fork=forks.find(*sets))
    return finding_of(blame, Position(call.group, call.seq), Outcome.DESYNC, certain=False)


def _unanswered(history: History) -> Finding | None:
    """A collective that some member never made. Its error was caught, or nobody waited for it."""
    for call in _first_unanswered_calls(history):
        left = history.yet_to_call(call) - {call.rank}
        found = divergence.trace(history, call, min(left), dict.fromkeys(left))
        # A background thread is cut off wherever it is when its rank exits.
        if found.blame.swallowed or call.thread == 0:
            return finding_of(*found, Outcome.DESYNC, certain=not found.blame.swallowed)
    return None


def _first_unanswered_calls(history: History) -> Iterator[Call]:
    """Those of each group. A job that aborts a group, or catches a short timeout, expects its peers to stay away."""
    for group, next_seq in history.next_seq.items():
        if group.backend and not history.is_aborted(group):
            seq = min((next_seq.get(rank, 0) for rank in history.present(group)), default=0)
            calls = history.calls_at(group, seq).values()
            if all(call.state != State.TIMED_OUT and call.count != 0 for call in calls):
                yield from (call for call in calls if history.yet_to_call(call) - {call.rank})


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
    return Finding(Outcome.PASS, evidence, certain=True, notes=tuple(_worth_knowing(history)))


def _worth_knowing(history: History) -> Iterator[notes.Note]:
    logs = history.ranks.values()
    yield from (notes.HandledSignal(log.rank, number) for log in logs for number in log.signals)
    if killed := tuple(log.rank for log in logs if log.was_killed_when_done):
        yield notes.KilledWhenDone(killed)
    if rescued := tuple(log.rank for log in logs if log.was_rescued):
        yield notes.Rescued(rescued)
