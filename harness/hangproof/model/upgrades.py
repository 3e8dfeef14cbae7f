"""How jobs ended on several releases: the values of a matrix, a baseline, a bisection and the catalogue."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from hangproof.model.verdict import Outcome, Verdict

FAIL = "fail"  # a test that failed with no verdict of its own
SKIPPED = "skipped"
UNAVAILABLE = "unavailable"  # the releases could not be installed, imported or run
OUTCOMES = (*map(str, Outcome), FAIL, SKIPPED, UNAVAILABLE)
# One bug gives any of the first three, depending on sizes and limits.
_KINDS = {"hang": "hang", "desync": "hang", "timeout": "hang", "crash": FAIL}

Versions = Mapping[str, str]  # by package, with "python"
Profile = list[dict[str, Any]]  # a job's `CallSource`s, as plain data that xdist can send
Period = Literal["batch", "step", "epoch", "job"]


@dataclass(frozen=True)
class Result:
    """How one job or test ended on one set of releases."""

    outcome: str
    cause: str | None = None
    summary: str = ""
    verdict: Mapping[str, Any] = field(default_factory=dict)  # as in report.json, if there is one
    collectives: Profile | None = None  # of a job that passed

    @classmethod
    def of(cls, verdict: Mapping[str, Any], collectives: Profile | None = None) -> Result:
        cause = verdict["cause"] and str(verdict["cause"])
        return cls(str(verdict["outcome"]), cause, verdict["summary"], verdict, collectives)

    @property
    def kind(self) -> str:
        """The outcome, with those that one bug can give counted as one."""
        return _KINDS.get(self.outcome, self.outcome)

    @property
    def failed(self) -> bool:
        return self.kind in ("hang", FAIL)

    @property
    def conclusive(self) -> bool:
        return self.failed or self.outcome == Outcome.PASS

    @property
    def ran(self) -> bool:
        return self.outcome not in (SKIPPED, UNAVAILABLE)

    def __str__(self) -> str:
        return f"{self.outcome} ({self.cause})" if self.cause else self.outcome


def is_regression(before: Result | None, now: Result) -> bool:
    """A failure that was not known, or a hang where the job used to fail cleanly."""
    if not now.failed:
        return False
    return before is None or not before.failed or (now.kind == "hang" and before.kind != "hang")


def is_improvement(before: Result | None, now: Result) -> bool:
    """A known failure has gone, or a hang has become a clean failure. The output calls this news."""
    if before is None or not before.failed or not now.conclusive:
        return False
    return now.kind != before.kind and not is_regression(before, now)


class CallSource(NamedTuple):
    """A line that makes a collective, and how often one rank's calls came from it."""

    op: str
    feature: str  # of the framework, if it is a known one
    label: str
    library: str  # empty if the user's code makes the call itself
    file: str
    line: int
    function: str
    text: str
    reached_from: str  # the user's line
    calls: int = 0  # 0 if only the end of the job is known
    times: int = 0  # in each period
    period: Period = "job"
    steps_hash: int = 0  # equal for calls that come at the same steps


class Change(NamedTuple):
    """A collective that a release added, removed, or makes another number of times."""

    kind: Literal["added", "removed", "repeated"]
    source: CallSource
    calls_before: int = 0  # if it is repeated


@dataclass
class Column:
    """One environment of a matrix, with its results by row."""

    name: str
    heading: str  # short enough for a table
    python: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    problem: Result | None = None  # why nothing ran
    results: dict[str, Result] = field(default_factory=dict)


class Cell(NamedTuple):
    row: str
    column: Column
    result: Result
    known: Result | None  # to the baseline or the catalogue
    changed: bool  # from the nearest column on its left where it ran
    compared_with: Column | None  # the nearest on its left where it passed too, if it passes
    changes: list[Change]  # since that one

    @property
    def regression(self) -> bool:
        return is_regression(self.known, self.result)

    @property
    def improvement(self) -> bool:
        return is_improvement(self.known, self.result)

    @property
    def lacks_answer(self) -> bool:
        """Whether it should have passed or failed. One that was inconclusive before need not."""
        if self.result.conclusive or self.result.outcome == SKIPPED:
            return False
        return self.result.outcome == UNAVAILABLE or self.known is None or self.known.conclusive


class Matrix(NamedTuple):
    columns: list[Column]
    rows: list[str]
    cells: list[Cell]
    reference: str | None  # "baseline" or "catalogue". Without one, every failure is a regression

    @property
    def exit_status(self) -> int:
        if any(cell.regression for cell in self.cells):
            return 1
        all_skipped = all(cell.result.outcome == SKIPPED for cell in self.cells)
        return 2 if all_skipped or any(cell.lacks_answer for cell in self.cells) else 0


class Boundary(NamedTuple):
    """The releases between which a job's result changes."""

    last_same: str
    first_changed: str
    stepped_over: list[str]  # between those two. Any of them may be the real first


class Bisection(NamedTuple):
    package: str
    start: str
    end: str
    tried: dict[str, Result]  # by release
    boundary: Boundary | None  # None if the ends do not differ


@dataclass
class Reproduction:
    """How a scenario of the catalogue went on the installed releases."""

    name: str
    skipped: str | None  # the reason
    verdicts: list[Verdict] = field(default_factory=list)  # on the bug, and on the fix
    fixed_upstream: str | None = None
    unexpected: list[tuple[str, str, Verdict]] = field(default_factory=list)  # a run, what was due, what came
