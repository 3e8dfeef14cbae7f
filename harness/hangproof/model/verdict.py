"""What hangproof concludes about a run."""

from __future__ import annotations

from dataclasses import InitVar, asdict, dataclass, field
from typing import Any

from hangproof.model.causes import Cause as Cause
from hangproof.model.choices import Slug, check_choice
from hangproof.model.results import Results

REPORT_FORMAT = 1


class Outcome(Slug):
    PASS = "pass"
    HANG = "hang"
    DESYNC = "desync"
    CRASH = "crash"
    TIMEOUT = "timeout"
    INTERRUPTED = "interrupted"
    INCONCLUSIVE = "inconclusive"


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
    fix: str | None = field(default=None, repr=False)
    decision: dict[str, Any] | None = field(default=None, repr=False)
    blame: str | None = field(default=None, repr=False)
    slow_ranks: list[int] = field(default_factory=list, repr=False)
    _results: InitVar[Results | None] = None  # no field, so that `asdict` and report.json leave it out

    def __post_init__(self, _results: Results | None) -> None:
        object.__setattr__(self, "_results", _results)

    def __str__(self) -> str:
        return self.report

    @property
    def results(self) -> list[Any]:
        """What the function given to `hangproof.run` returned, by rank. None for a rank that returned nothing.

        Raises `HangproofError` if a value could not be pickled, or cannot be loaded in this process.
        """
        results: Results | None = vars(self).get("_results")
        return results.values if results else [None] * self.world_size


class JobFailed(AssertionError):
    """The job did not end as expected. The message is the report."""

    def __init__(self, message: str, verdict: Verdict) -> None:
        super().__init__(message, verdict)
        self.verdict = verdict

    def __str__(self) -> str:
        return str(self.args[0])


def as_json(verdict: Verdict) -> dict[str, Any]:
    return {"format": verdict.format, **asdict(verdict)}


def check_expect(expect: object) -> None:
    if expect is not None:
        check_choice("expect= value", expect, [*Outcome, *Cause])


def meets(verdict: Verdict, expect: str | None) -> bool:
    """Whether the verdict has the expected outcome or cause; a pass, if none is given."""
    all_fired = all(fault["fired"] for fault in verdict.faults)
    if not all_fired and expect not in (Outcome.INCONCLUSIVE, Cause.FAULT_NOT_FIRED):
        return False  # it may have failed as expected, but not because of the fault
    return (expect or Outcome.PASS) in (verdict.outcome, verdict.cause)
