"""The search: known failures, then each target in turn, then combinations from Hypothesis."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import hypothesis

from hangproof.hunting import candidates
from hangproof.hunting.candidates import Candidate, Target
from hangproof.hunting.trials import Trials
from hangproof.judge.injected import BROKEN
from hangproof.model.job import Limits
from hangproof.model.verdict import Outcome, Verdict
from hangproof.session.result import Result

_MAX_FAULTS = 3
_EARLIEST_TRIED = 6  # one by one. Beyond those, the distance is halved


class Hit(NamedTuple):
    """Faults that broke the job, and how."""

    specs: list[str]
    result: Result


@dataclass
class Coverage:
    targets: list[Target]
    tried: list[Target] = field(default_factory=list)
    crashes: int = 0
    apart: dict[str, Hit] = field(default_factory=dict)  # by kind
    unconfirmed: list[list[str]] = field(default_factory=list)


class _Over(BaseException):
    """Ends the search. Hypothesis lets this through, and does not run the example again."""

    def __init__(self, hit: Hit | None = None) -> None:
        self.hit = hit


class Search:
    def __init__(
        self,
        trials: Trials,
        coverage: Coverage,
        limits: Limits,
        deadline: float,
        confirm: Callable[[list[str]], Result],
        show: Callable[[Sequence[str], Verdict], None],
    ) -> None:
        self._trials, self._coverage, self._limits, self._deadline = trials, coverage, limits, deadline
        self._confirm, self._show = confirm, show
        self._results: dict[tuple[str, ...], Result | None] = {}

    def run(self, known: Sequence[list[str]], apart: Sequence[str], seed: int) -> Hit | None:
        try:
            for specs in known:
                if self._breaks(specs):
                    self._end_if_confirmed(specs)
            self._sweep(apart, seed)
            self._combine([target for target in self._coverage.targets if target.kind not in apart], seed)
        except _Over as over:
            return over.hit
        return None

    def _sweep(self, apart: Sequence[str], seed: int) -> None:
        coverage = self._coverage
        for target, candidate in candidates.sweep(coverage.targets, seed):
            if target.kind in coverage.apart and target in coverage.tried:
                continue
            broken = self._breaks([candidate.spec])
            if target not in coverage.tried:
                coverage.tried.append(target)
            if broken and target.kind in apart:
                coverage.apart.setdefault(target.kind, Hit([candidate.spec], broken))
            elif broken:
                self._shrink_and_confirm([candidate])

    def _combine(self, targets: list[Target], seed: int) -> None:
        @hypothesis.seed(seed)
        @hypothesis.settings(
            hypothesis.settings.get_profile("default"),
            max_examples=10**6,
            phases=[hypothesis.Phase.generate],
            deadline=None,
            database=None,
            derandomize=False,
            suppress_health_check=list(hypothesis.HealthCheck),
            verbosity=hypothesis.Verbosity.quiet,
        )
        @hypothesis.given(candidates.combinations(targets, _MAX_FAULTS))
        def survives(faults: list[Candidate]) -> None:
            if self._breaks([fault.spec for fault in faults]):
                self._shrink_and_confirm(faults)

        if targets:
            survives()

    def _shrink_and_confirm(self, found: list[Candidate]) -> None:
        smallest = [found]

        def accept(faults: list[Candidate]) -> bool:
            broke = bool(faults and self._breaks([fault.spec for fault in faults]))
            smallest.extend([faults] if broke else [])
            return broke

        with contextlib.suppress(_Over):  # out of time: confirm what we have
            shrink(found, accept)
        for faults in dict.fromkeys((tuple(smallest[-1]), tuple(found))):
            self._end_if_confirmed([fault.spec for fault in faults])

    def _end_if_confirmed(self, specs: list[str]) -> None:
        if specs not in self._coverage.unconfirmed:
            result = self._confirm(specs)
            if result.verdict.outcome in BROKEN:
                raise _Over(Hit(specs, result))
            self._coverage.unconfirmed.append(specs)

    def _breaks(self, specs: Sequence[str]) -> Result | None:
        """Run a trial, and return its result if the job broke. A rank that fails before any divergence has not."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise _Over
        if tuple(specs) not in self._results:
            timeout = min(self._limits.timeout or left, left)
            result = self._trials.run(specs, Limits(timeout, self._limits.stall))
            verdict = result.verdict
            if verdict.outcome == Outcome.TIMEOUT and timeout == left:
                raise _Over
            self._show(specs, verdict)
            self._coverage.crashes += verdict.outcome == Outcome.CRASH
            self._results[tuple(specs)] = replace(result, attempts=()) if verdict.outcome in BROKEN else None
        return self._results[tuple(specs)]


def shrink(faults: list[Candidate], breaks: Callable[[list[Candidate]], bool]) -> list[Candidate]:
    """The fewest faults, each as early as it can be. A trial costs too much for Hypothesis's own shrinker."""
    for fault in list(faults):
        if breaks(fewer := [other for other in faults if other is not fault]):
            faults = fewer
    for at in range(len(faults)):

        def moved(nth: int, at: int = at) -> bool:
            nonlocal faults
            earlier = [*faults[:at], faults[at]._replace(nth=nth), *faults[at + 1 :]]
            faults = earlier if (broke := breaks(earlier)) else faults
            return broke

        low = next(
            (nth for nth in range(1, min(faults[at].nth, _EARLIEST_TRIED + 1)) if moved(nth)), _EARLIEST_TRIED
        )
        while faults[at].nth - low > 1:
            middle = (low + faults[at].nth) // 2
            low = low if moved(middle) else middle
    return faults
