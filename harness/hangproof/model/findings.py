"""What the judge concludes, as data. report/ puts it into words."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from hangproof.model import causes
from hangproof.model.decisions import Decision
from hangproof.model.frames import Frame
from hangproof.model.history import Position
from hangproof.model.notes import Note, SlowRanks
from hangproof.model.operations import Raised
from hangproof.model.verdict import Outcome

_SEEN_IN_THE_CALLS = (causes.Cause.ARGUMENT_MISMATCH, causes.Cause.REORDERED_COLLECTIVES)


class Place(NamedTuple):
    rank: int
    frame: Frame


@dataclass(frozen=True)
class Finding:
    outcome: Outcome
    evidence: causes.Evidence
    certain: bool
    culprits: tuple[int, ...] = ()
    places: tuple[Place, ...] = ()  # the most responsible first
    divergence: Position | None = None
    raised: Raised | None = None  # an exception whose traceback is worth showing
    decision: Decision | None = None
    notes: tuple[Note, ...] = ()
    injections: tuple[causes.Injection, ...] = ()
    is_injected: bool = False  # an injected fault is the whole cause, so the job has nothing to fix
    others: tuple[
        causes.Evidence, ...
    ] = ()  # further hangs of the same job, whose culprits and places it has too

    @property
    def cause(self) -> causes.Cause | None:
        return self.evidence.cause

    @property
    def slow_ranks(self) -> list[int]:
        notes = (note for note in self.notes if isinstance(note, SlowRanks))
        return sorted(slow.call.rank for note in notes for slow in note.ranks)

    @property
    def is_blame_observed(self) -> bool:
        """Whether the record shows the culprits at the line, and no rule had to choose them."""
        found = self.evidence
        if isinstance(found, causes.InLog | causes.OnStacks):
            return found.is_observed
        if not isinstance(found, causes.Diverged):
            return True
        if found.raised or found.flag or found.resumed_apart or found.cause == causes.Cause.SHARED_GROUP:
            return True
        if found.decision and not found.decision.is_a_lead:
            return found.decision.is_observed
        is_one_line = found.other_call and found.other_call.site.stack == found.call.site.stack
        return bool(is_one_line) and found.cause in _SEEN_IN_THE_CALLS

    def with_notes(self, *notes: Note) -> Finding:
        return replace(self, notes=(*self.notes, *notes))
