"""Find the first release on which a job ends differently."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.upgrades import FAIL, SKIPPED, UNAVAILABLE, Bisection, Boundary, Result
from hangproof.report import bisection as report
from hangproof.report.matrix import cell_text
from hangproof.upgrades import installer, running
from hangproof.upgrades.building import Builder
from hangproof.upgrades.cases import Case
from hangproof.upgrades.environments import Unavailable
from hangproof.upgrades.matrix import Runner

_WORST_FIRST = ("hang", FAIL, UNAVAILABLE, "interrupted", "inconclusive", "pass", SKIPPED)


@dataclass
class Bisector:
    """Runs one case on the releases of one package, each at most once."""

    case: Case
    package: str
    held: Mapping[str, str]  # other packages' releases
    builder: Builder
    runs: Path | None  # where run folders go
    say: Callable[[str], None]
    _tried: dict[str, Result] = field(default_factory=dict)

    def run(self, ends: Sequence[str]) -> Bisection:
        with running.interruptible():
            start, end = self._usable(ends)
            differ = self._tried[start].kind != self._tried[end].kind
            boundary = search([start, *self._between(start, end), end], self._result_on) if differ else None
        return Bisection(self.package, start, end, self._tried, boundary)

    def _usable(self, ends: Sequence[str]) -> tuple[str, str]:
        """Look up `latest`, and check that the case runs on both ends."""
        try:
            start, end = (self.builder.release(self.package, version) for version in ends)
        except Unavailable as error:
            raise HangproofError(f"cannot find the latest {self.package}: {error.result.summary}") from None
        if Version(start) == Version(end):
            raise UsageError(f"both ends are {self.package} {start}")
        for version in (start, end):
            if not (result := self._result_on(version)).ran:
                reason = f"{cell_text(result)}: {result.summary}"
                raise HangproofError(f"{self.package} {version} is no use as an end: {reason}")
        return start, end

    def _between(self, start: str, end: str) -> list[str]:
        """The published releases between the ends, in order from `start`."""
        low, high = sorted(map(Version, (start, end)))
        try:
            between = installer.releases_between(self.package, low, high, self.builder.base.python)
        except installer.Refused as error:
            raise HangproofError(f"cannot list the releases of {self.package}: {error}") from None
        self.say(report.releases_found(len(between), start, end))
        return [str(version) for version in sorted(between, reverse=Version(start) == high)]

    def _result_on(self, version: str) -> Result:
        if version not in self._tried:
            runner = Runner([self.case], self.runs, say=lambda _: None)
            column = runner.on_releases(self.builder, {self.package: version, **self.held})
            # Of a suite's tests, the worst speaks for it.
            result = column.problem or min(column.results.values(), key=lambda r: _WORST_FIRST.index(r.kind))
            self.say(report.release_tried(self.package, version, result))
            self._tried[version] = result
        return self._tried[version]


def search(releases: Sequence[str], result_on: Callable[[str], Result]) -> Boundary:
    """Halve releases whose first and last differ. One that is like neither, or gives no answer, is stepped over."""
    kinds = [result_on(release).kind for release in (releases[0], releases[-1])]
    low, high = 0, len(releases) - 1
    passed_over: set[int] = set()
    while untried := [index for index in range(low + 1, high) if index not in passed_over]:
        middle = untried[len(untried) // 2]
        kind = result_on(releases[middle]).kind
        if kind == kinds[0]:
            low = middle
        elif kind == kinds[1]:
            high = middle
        else:
            passed_over.add(middle)
    return Boundary(releases[low], releases[high], list(releases[low + 1 : high]))
