"""Account for injected faults: where each fired, and whether the failure is the fault or a bug behind it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hangproof.judge.places import places_of
from hangproof.model.causes import BrokenByFault, Cause, FaultNeverFired, Injection, Missed
from hangproof.model.faults import Fault, base_of
from hangproof.model.findings import Finding
from hangproof.model.history import Firing, History
from hangproof.model.notes import FaultRole
from hangproof.model.verdict import Outcome

BROKEN = (Outcome.HANG, Outcome.DESYNC, Outcome.TIMEOUT)


def account(
    found: Finding, faults: Sequence[Fault], history: History, attempts: Sequence[History]
) -> Finding:
    """Add the faults to the finding for `history`, which is one of the attempts."""
    injections = tuple(_injection(number, fault, attempts) for number, fault in enumerate(faults))
    found = replace(found, injections=injections)
    if found.outcome == Outcome.PASS:
        for fault, _, missed in injections:
            if missed:
                return replace(found, outcome=Outcome.INCONCLUSIVE, evidence=FaultNeverFired(fault, missed))
        return found
    firings = [firing for firing in _firings([history]) if firing.number < len(faults)]
    if not firings or found.outcome == Outcome.INCONCLUSIVE:
        return found
    for firing in firings:
        fault = faults[firing.number]
        died_of_it = (
            fault.leaves_no_stack and found.outcome == Outcome.CRASH and firing.rank in found.culprits
        )
        if fault.breaks_any_job or died_of_it:
            return _blame_the_fault(
                found, fault, [other for other in firings if other.number == firing.number]
            )
    return found.with_notes(FaultRole("exposed a bug" if found.outcome in BROKEN else "led to a crash"))


def _blame_the_fault(found: Finding, fault: Fault, firings: list[Firing]) -> Finding:
    ranks = tuple(sorted({firing.rank for firing in firings}))
    places = places_of([*((firing.rank, firing.site.user_frame) for firing in firings), *found.places])
    found = replace(found, culprits=ranks, places=places, decision=None, is_injected=True).with_notes(
        FaultRole("is the failure")
    )
    if fault.cause == Cause.DISCONNECTED:  # the ranks' calls agreed, and only their errors show
        found = replace(found, outcome=Outcome.CRASH if found.certain else found.outcome, divergence=None)
    elif fault.cause is None or found.outcome not in BROKEN:
        return found
    return replace(found, evidence=BrokenByFault(Cause(fault.cause), ranks, firings[0]))


def _firings(attempts: Sequence[History]) -> list[Firing]:
    return [firing for history in attempts for log in history.ranks.values() for firing in log.firings]


def _injection(number: int, fault: Fault, attempts: Sequence[History]) -> Injection:
    firings = tuple(firing for firing in _firings(attempts) if firing.number == number)
    return Injection(fault, firings, None if firings else _why_missed(fault, attempts))


def _why_missed(fault: Fault, attempts: Sequence[History]) -> Missed:
    if fault.attempt > len(attempts):
        return Missed("attempts", len(attempts))
    ranks = attempts[fault.attempt - 1].ranks
    log = next((ranks[rank] for rank in fault.ranks or ranks if rank in ranks), None)
    if log is None:
        return Missed("ranks", len(ranks))
    if log.absent or log.gap:
        return Missed("record", rank=log.rank)
    count = sum(n for point, n in log.points.items() if fault.point in (point, base_of(point)))
    if count >= fault.nth:
        return Missed("data")
    key, _, name = fault.point.partition("=")
    others = [point.partition("=")[2] for point in log.points if name and point.startswith(f"{key}=")]
    return Missed("points", count, log.rank, tuple(sorted(others)))
