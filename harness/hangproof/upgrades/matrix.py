"""Every case in every environment, and what that amounts to."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hangproof.upgrades import collectives, environments, running
from hangproof.upgrades.building import Builder, label
from hangproof.upgrades.cases import Case
from hangproof.upgrades.environments import Environment, Unavailable
from hangproof.upgrades.results import SKIPPED, UNAVAILABLE, Result, Versions, is_news, is_regression

Reference = Callable[[str, Versions], Result | None]  # what is already known of a row on some releases
Unfit = Callable[[Case, Versions], str | None]  # why a case does not apply to them


@dataclass
class Column:
    name: str
    heading: str  # short enough for a table
    python: str = ""
    versions: dict[str, str] = field(default_factory=dict)
    problem: Result | None = None  # why nothing ran
    results: dict[str, Result] = field(default_factory=dict)

    def result(self, row: str) -> Result | None:
        return self.problem or self.results.get(row)


class Cell(NamedTuple):
    row: str
    column: Column
    result: Result
    known: Result | None
    changed: bool  # from the nearest column on its left that has an answer
    compared_with: Column | None  # the nearest on its left where it passed too, if it passes
    regression: bool
    news: bool

    @property
    def changes(self) -> list[collectives.Change]:
        before = self.compared_with.results[self.row].collectives if self.compared_with else None
        after = self.result.collectives
        return [] if before is None or after is None else collectives.changes(before, after)


@dataclass(frozen=True)
class Runner:
    cases: Sequence[Case]
    runs: Path | None  # where run folders go
    say: Callable[[str], None]
    unfit: Unfit = lambda case, versions: None

    def on_releases(self, builder: Builder, wanted: dict[str, str]) -> Column:
        column = Column(label(wanted), " / ".join(wanted.values()))
        try:
            wanted = {package: builder.release(package, version) for package, version in wanted.items()}
            column = Column(label(wanted), " / ".join(wanted.values()))
            self._fill(column, builder.build(wanted), list(wanted))
        except Unavailable as error:
            column.problem = error.result
        return column

    def on_python(self, python: str, name: str) -> Column:
        column = Column(
            name, name if len(name) < 24 else os.path.basename(name.removesuffix("/bin/python").rstrip("/"))
        )
        try:
            self._fill(column, environments.existing(python), [])
        except Unavailable as error:
            column.problem = error.result
        return column

    def _fill(self, column: Column, environment: Environment, varied: list[str]) -> None:
        self.say(f"running on {column.name}")
        column.python, column.versions = environment.python, environment.versions(varied)
        reasons = [self.unfit(case, column.versions) for case in self.cases]
        fit = [case for case, reason in zip(self.cases, reasons, strict=True) if not reason]
        ran = dict(running.run_all(environment, fit, self.runs))
        for case, reason in zip(self.cases, reasons, strict=True):
            if reason or case.name in ran:
                column.results[case.name] = Result(SKIPPED, None, reason) if reason else ran[case.name]
        column.results |= ran


class Matrix:
    def __init__(self, columns: list[Column], names: Sequence[str], reference: Reference | None) -> None:
        """`names` are the rows to show if nothing ran. Without a reference, every failure counts."""
        self.columns, self.has_reference = columns, reference is not None
        self.rows = list(dict.fromkeys(row for column in columns for row in column.results)) or list(names)
        self.cells = [cell for row in self.rows for cell in self._row(row, reference)]

    @property
    def exit_status(self) -> int:
        if any(cell.regression for cell in self.cells):
            return 1
        unanswered = (
            cell.result.outcome == UNAVAILABLE or cell.known is None or cell.known.conclusive
            for cell in self.cells
            if not cell.result.conclusive and cell.result.outcome != SKIPPED
        )
        return 2 if any(unanswered) or all(cell.result.outcome == SKIPPED for cell in self.cells) else 0

    def _row(self, row: str, reference: Reference | None) -> Iterator[Cell]:
        previous: Result | None = None
        passed_on: Column | None = None
        for column in self.columns:
            if result := column.result(row):
                known = reference(row, column.versions) if reference and not column.problem else None
                answered, passes = result.outcome not in (SKIPPED, UNAVAILABLE), result.outcome == "pass"
                changed = answered and previous is not None and previous.kind != result.kind
                compared_with = passed_on if passes else None
                yield Cell(
                    row,
                    column,
                    result,
                    known,
                    changed,
                    compared_with,
                    is_regression(known, result),
                    is_news(known, result),
                )
                previous, passed_on = result if answered else previous, column if passes else passed_on
