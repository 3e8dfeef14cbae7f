"""Account for injected faults: where each fired, and whether the failure is the fault or a bug behind it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hangproof.judge.explaining import moment, places_of
from hangproof.model.diagnosis import Diagnosis, Injection
from hangproof.model.faults import KINDS, Fault, base_of
from hangproof.model.history import Firing, History
from hangproof.model.verdict import Cause, Outcome
from hangproof.model.wording import count_of, name_ranks

_LEAVE_NO_STACK = ("kill", "exit", "terminate", "torn-write", "freeze")
_CAUSES = {"skip": Cause.SKIPPED_COLLECTIVE, "duplicate": Cause.EXTRA_COLLECTIVE}
_NOUNS = {"step": "optimizer step", "checkpoint": "checkpoint write"}
BROKEN = (Outcome.HANG, Outcome.DESYNC, Outcome.TIMEOUT)


def account(
    diagnosis: Diagnosis, faults: Sequence[Fault], history: History, attempts: Sequence[History]
) -> Diagnosis:
    """`history` is the attempt that was diagnosed."""
    injections = tuple(_injection(number, fault, attempts) for number, fault in enumerate(faults))
    here = [(faults[firing.number], firing) for firing in _firings([history]) if firing.number < len(faults)]
    diagnosis = replace(diagnosis, injections=injections)
    if diagnosis.outcome == Outcome.PASS:
        missed = next((injection for injection in injections if not injection.firings), None)
        if missed is None:
            return diagnosis
        summary = f"nothing failed, but {missed.spec} never fired: {missed.account}"
        return replace(diagnosis, outcome=Outcome.INCONCLUSIVE, cause=Cause.FAULT_NOT_FIRED, summary=summary)
    if not here or diagnosis.outcome == Outcome.INCONCLUSIVE:
        return diagnosis
    for fault, firing in here:
        died_of_it = fault.kind in _LEAVE_NO_STACK and diagnosis.outcome == Outcome.CRASH
        if fault.breaks_any_job or (died_of_it and firing.rank in diagnosis.culprits):
            return _the_fault_itself(diagnosis, fault, [f for other, f in here if other is fault])
    if diagnosis.outcome in BROKEN:
        note = "the fault only set this off. The bug is in the job, at the line above"
    else:
        note = "this failure follows from the injected fault, and no divergence came before it"
    return replace(diagnosis, notes=(*diagnosis.notes, note))


def _the_fault_itself(diagnosis: Diagnosis, fault: Fault, firings: list[Firing]) -> Diagnosis:
    ranks = tuple(sorted({firing.rank for firing in firings}))
    places = places_of([*((firing.rank, firing.site.user_frame) for firing in firings), *diagnosis.places])
    note = "this is the injected fault itself, and shows no bug in the job"
    found = replace(
        diagnosis, culprits=ranks, places=places, fix="", explanation="", notes=(*diagnosis.notes, note)
    )
    if fault.kind == "disconnect":
        outcome = Outcome.CRASH if diagnosis.certain else diagnosis.outcome
        summary = f"the connections of {name_ranks(ranks)} were cut"
        return replace(found, outcome=outcome, cause=Cause.DISCONNECTED, summary=summary, divergence=None)
    if fault.kind in _CAUSES and diagnosis.outcome in BROKEN:
        summary = f"{name_ranks(ranks)} {'skipped' if fault.kind == 'skip' else 'repeated'} a collective"
        return replace(found, cause=_CAUSES[fault.kind], summary=summary + moment(firings[0]))
    return found


def _firings(attempts: Sequence[History]) -> list[Firing]:
    return [firing for history in attempts for log in history.ranks.values() for firing in log.firings]


def _injection(number: int, fault: Fault, attempts: Sequence[History]) -> Injection:
    firings = tuple(firing for firing in _firings(attempts) if firing.number == number)
    return Injection(fault.spec, firings, moment(firings[0]) if firings else _why_not(fault, attempts))


def _why_not(fault: Fault, attempts: Sequence[History]) -> str:
    if fault.attempt > len(attempts):
        return f"the job had {count_of(len(attempts), 'attempt')}"
    ranks = attempts[fault.attempt - 1].ranks
    logs = [ranks[rank] for rank in fault.ranks or ranks if rank in ranks]
    if not logs:
        return f"the job had {count_of(len(ranks), 'rank')}"
    log = logs[0]
    if log.absent or log.gap:
        return f"rank {log.rank} was not recorded"
    count = sum(n for point, n in log.points.items() if fault.point in (point, base_of(point)))
    if count < fault.nth:
        key, _, name = fault.point.partition("=")
        noun = _NOUNS.get(key) or (f"{name} call" if name else f"{key} point" if key != "collective" else key)
        others = [point.partition("=")[2] for point in log.points if name and point.startswith(f"{key}=")]
        hint = f" (it had {', '.join(sorted(others)[:8])})" if others and not count else ""
        return f"rank {log.rank} had {count_of(count, noun)}{hint}"
    acts_on = KINDS[fault.kind].acts_on
    return (
        f"no {acts_on[0]} that it could act on came after its point" if acts_on else "see the rank's warning"
    )
