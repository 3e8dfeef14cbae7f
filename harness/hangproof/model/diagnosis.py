"""What passes between the supervisor, the judge and the report."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

from hangproof.model.frames import Frame
from hangproof.model.history import Firing
from hangproof.model.operations import Group, Raised
from hangproof.model.verdict import Cause, Outcome


class Ending(NamedTuple):
    """Why supervision stopped."""

    reason: Literal["exited", "proof", "stall", "timeout", "signal", "unknown"]
    seconds: float = 0.0  # the limit that was reached
    signal: int = 0
    status: int | None = None  # of a watched command that has exited


class Slot(NamedTuple):
    group: Group
    position: int


class Place(NamedTuple):
    rank: int
    frame: Frame


class Injection(NamedTuple):
    spec: str
    firings: tuple[Firing, ...]
    account: str  # when it fired, or why it did not


@dataclass(frozen=True)
class Diagnosis:
    outcome: Outcome
    cause: Cause | None
    certain: bool
    summary: str
    culprits: tuple[int, ...] = ()
    places: tuple[Place, ...] = ()  # the most responsible first
    explanation: str = ""
    fix: str = ""
    divergence: Slot | None = None
    raised: Raised | None = None
    notes: tuple[str, ...] = ()
    injections: tuple[Injection, ...] = ()
