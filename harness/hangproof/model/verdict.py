"""What hangproof concludes about a run."""

from __future__ import annotations

from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any

REPORT_FORMAT = 1


class Slug(str, Enum):
    """An enum whose members compare, print and serialise as their text."""

    def __str__(self) -> str:
        return str(self.value)

    def __repr__(self) -> str:
        return repr(self.value)


class Outcome(Slug):
    PASS = "pass"
    HANG = "hang"
    DESYNC = "desync"
    CRASH = "crash"
    TIMEOUT = "timeout"
    INTERRUPTED = "interrupted"
    INCONCLUSIVE = "inconclusive"


class Cause(Slug):
    """Root causes. Each has a section in docs/causes.md."""

    EXTRA_COLLECTIVE = "extra-collective"
    SKIPPED_COLLECTIVE = "skipped-collective"
    UNEVEN_STEPS = "uneven-steps"
    DIFFERENT_COLLECTIVES = "different-collectives"
    REORDERED_COLLECTIVES = "reordered-collectives"
    ARGUMENT_MISMATCH = "argument-mismatch"
    HIDDEN_EXCEPTION = "hidden-exception"
    SHARED_GROUP = "shared-group"
    GROUP_MISMATCH = "group-mismatch"
    UNMATCHED_MESSAGE = "unmatched-message"
    STALLED_RANK = "stalled-rank"
    STALLED_COLLECTIVE = "stalled-collective"
    RENDEZVOUS = "rendezvous"
    STORE_WAIT = "store-wait"
    BLOCKED_EXIT = "blocked-exit"
    EXCEPTION = "exception"
    KILLED = "killed"
    EXIT_STATUS = "exit-status"
    SHARED_DEVICE = "shared-device"
    DISCONNECTED = "disconnected"
    TIME_LIMIT = "time-limit"
    SIGNAL = "signal"
    NO_PROCESS_GROUP = "no-process-group"
    WRONG_BACKEND = "wrong-backend"
    MISSING_RECORD = "missing-record"
    FAULT_NOT_FIRED = "fault-not-fired"


@dataclass(frozen=True)
class Site:
    """A line of the user's code, on one rank."""

    rank: int
    file: str
    line: int
    function: str


@dataclass(frozen=True)
class Verdict:
    """The result of one run. `report.json` has the same fields; docs/reference.md explains them."""

    outcome: Outcome
    cause: Cause | None
    certain: bool
    culprit_ranks: list[int]
    sites: list[Site]
    summary: str
    world_size: int
    backend: str | None
    collectives: int
    exit_codes: list[int | None]
    first_divergence: dict[str, Any] | None = field(repr=False)
    stacks: list[dict[str, Any]] = field(repr=False)
    notes: list[str] = field(repr=False)
    report: str = field(repr=False)
    run_dir: str
    faults: list[dict[str, Any]] = field(default_factory=list, repr=False)
    format: int = field(default=REPORT_FORMAT, repr=False)

    def __str__(self) -> str:
        return self.report


def as_json(verdict: Verdict) -> dict[str, Any]:
    return {"format": verdict.format, **asdict(verdict)}


def meets(verdict: Verdict, expect: str | None) -> bool:
    """Whether the verdict has the expected outcome or cause; a pass, if none is given."""
    if expect not in (Outcome.INCONCLUSIVE, Cause.FAULT_NOT_FIRED) and not all(
        f["fired"] for f in verdict.faults
    ):
        return False  # it may have failed as expected, but not because of the fault
    return (expect or Outcome.PASS) in (verdict.outcome, verdict.cause)
