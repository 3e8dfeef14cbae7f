"""Run every case in every environment, and compare the results."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from hangproof.model.upgrades import SKIPPED, Cell, Column, Matrix, Result, Versions
from hangproof.upgrades import collectives, environments, running
from hangproof.upgrades.building import Builder, label
from hangproof.upgrades.cases import Case
from hangproof.upgrades.environments import Environment, Unavailable

_WIDEST_HEADING = 23


class Reference(NamedTuple):
    """Results that are already known."""

    name: str
    result: Callable[[str, Versions], Result | None]  # of a row, on some releases


@dataclass(frozen=True)
class Runner:
    """Makes the columns of a matrix."""

    cases: Sequence[Case]
    runs: Path | None  # where run folders go
    say: Callable[[str], None]

    def on_all(
        self,
        releases: Sequence[dict[str, str]],
        pythons: Mapping[str, str],
        base: str | None,
        pin_files: Sequence[Path],
    ) -> list[Column]:
        """A column for each set of releases, or else one for the base; then one for each named Python."""
        with running.interruptible():
            if any(releases):
                builder = Builder(base, pin_files, self.say)
                columns = [self.on_releases(builder, wanted) for wanted in releases]
            else:
                columns = []
                pythons = {environments.find_python(base): base or "installed", **pythons}
            return columns + [self._on_python(python, name) for python, name in pythons.items()]

    def on_releases(self, builder: Builder, wanted: dict[str, str]) -> Column:
        column = Column(label(wanted), " / ".join(wanted.values()))
        try:
            wanted = {package: builder.release(package, version) for package, version in wanted.items()}
            column = Column(label(wanted), " / ".join(wanted.values()))  # now without `latest`
            self._fill(column, builder.build(wanted), list(wanted))
        except Unavailable as error:
            column.problem = error.result
        return column

    def _on_python(self, python: str, name: str) -> Column:
        folder = os.path.basename(name.removesuffix("/bin/python").rstrip("/"))
        column = Column(name, name if len(name) <= _WIDEST_HEADING else folder)
        try:
            self._fill(column, environments.existing(python), [])
        except Unavailable as error:
            column.problem = error.result
        return column

    def _fill(self, column: Column, environment: Environment, varied: list[str]) -> None:
        self.say(f"running on {column.name}")
        column.python, column.versions = environment.python, environment.versions(varied)
        fit = [case for case in self.cases if not case.unfit_for(column.versions)]
        ran = running.run_all(environment, fit, self.runs)
        for case in self.cases:  # skipped rows keep their places
            if reason := case.unfit_for(column.versions):
                column.results[case.name] = Result(SKIPPED, summary=reason)
            elif case.name in ran:
                column.results[case.name] = ran[case.name]
        column.results |= ran


def compare(columns: list[Column], names: Sequence[str], reference: Reference | None) -> Matrix:
    """Compare each result with those on its left and with the reference. `names` are the rows if nothing ran."""
    rows = list(dict.fromkeys(row for column in columns for row in column.results)) or list(names)
    cells = [cell for row in rows for cell in _cells(row, columns, reference)]
    return Matrix(columns, rows, cells, reference.name if reference else None)


def _cells(row: str, columns: list[Column], reference: Reference | None) -> Iterator[Cell]:
    previous: Result | None = None
    passed_on: Column | None = None
    for column in columns:
        result = column.problem or column.results.get(row)
        if result is None:
            continue
        known = reference.result(row, column.versions) if reference and not column.problem else None
        changed = result.ran and previous is not None and previous.kind != result.kind
        compared_with = passed_on if result.outcome == "pass" else None
        before = compared_with.results[row].collectives if compared_with else None
        changes = collectives.changes(before, result.collectives)
        yield Cell(row, column, result, known, changed, compared_with, changes)
        if result.ran:
            previous = result
        if result.outcome == "pass":
            passed_on = column
