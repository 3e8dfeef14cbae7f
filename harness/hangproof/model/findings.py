"""What the judge concludes, as data. report/ puts it into words."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from hangproof.model import causes
from hangproof.model.frames import Frame
from hangproof.model.history import Position
from hangproof.model.notes import Note
from hangproof.model.operations import Raised
from hangproof.model.verdict import Outcome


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
    notes: tuple[Note, ...] = ()
    injections: tuple[causes.Injection, ...] = ()
    is_injected: bool = False  # an injected fault is the whole cause, so the job has nothing to fix

    @property
    def cause(self) -> causes.Cause | None:
        return self.evidence.cause

    def with_notes(self, *notes: Note) -> Finding:
        return replace(self, notes=(*self.notes, *notes))
