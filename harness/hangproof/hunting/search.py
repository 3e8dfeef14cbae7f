"""The search: known failures, then each target in turn, then combinations from Hypothesis."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import hypothesis

from hangproof.hunting import candidates
from hangproof.hunting.branches import Branches
from hangproof.hunting.candidates import Candidate, Target
from hangproof.hunting.trials import Trials
from hangproof.judge.injected import BROKEN
from hangproof.model.job import Limits
from hangproof.model.verdict import Outcome, Verdict
from hangproof.session.result import Result

_MAX_FAULTS = 3
_MOST_MISSES = 2  # of a target whose faults find nothing to act on
_EARLIEST_TRIED = 6  # one by one. Beyond those, the distance is halved


class Hit(NamedTuple):
    """Faults that broke the job, and how."""

    specs: list[str]
    result: Result


@dataclass
class Coverage:
    targets: list[Target]
    branches: Branches
    tried: list[Target] = field(default_factory=list)  # one of their faults has fired
    misses: Counter[Target] = field(default_factory=Counter)  # trials in which the fault never fired
    crashes: int = 0
    apart: dict[str, Hit] = field(default_factory=dict)  # by kind
    unconfirmed: list[list[str]] = field(default_factory=list)

    @property
    def untried(self) -> list[Target]:
        return [target for target in self.targets if target not in self.tried and not self.misses[target]]

    @property
    def never_fired(self) -> list[Target]:
        return [target for target in self.targets if target not in self.tried and self.misses[target]]


class _Seen(NamedTuple):
    """What a trial showed."""

    fired: bool
    took_a_new_way: bool  # at any condition of the user's
    crashed: bool  # a rank failed before any divergence, which is no finding
    broken: Result | None


class _Over(BaseException):
    """Ends the search. Hypothesis lets this through, and does not run the example again."""

    def __init__(self, hit: Hit | None = None) -> None:
        self.hit = hit


class Search:
    def __init__(
        self,
        trials: Trials,
        coverage: Coverage,
        limits_for: Callable[[Sequence[str]], Limits],
        deadline: float,
        confirm: Callable[[list[str]], Result],
        show: Callable[[Sequence[str], Verdict], None],
    ) -> None:
        self._trials, self._coverage, self._deadline = trials, coverage, deadline
        self._limits_for, self._confirm, self._show = limits_for, confirm, show
        self._seen: dict[tuple[str, ...], _Seen] = {}

    def run(self, known: Sequence[list[str]], apart: Sequence[str], seed: int) -> Hit | None:
        try:
            for specs in known:
                if self._breaks(specs):
                    self._end_if_confirmed(specs)
            self._sweep(apart, seed)
            self._combine([target for target in self._coverage.tried if target.kind not in apart], seed)
        except _Over as over:
            return over.hit
        return None

    def _sweep(self, apart: Sequence[str], seed: int) -> None:
        coverage = self._coverage
        for target, candidate in candidates.sweep(coverage.targets, seed, coverage.branches):
            if target.kind in coverage.apart and target in coverage.tried:
                continue
            if coverage.misses[target] >= _MOST_MISSES and target not in coverage.tried:
                continue
            seen = self._try(target, candidate, apart)
            # A fault that raises ends most jobs. Any other that does has found something that the job cannot take.
            raises = candidates.DISTURBANCES[target.kind].changes not in ("values", "order")
            if target.kind not in apart and (seen.took_a_new_way or (seen.crashed and not raises)):
                for other in candidates.elsewhere(target, candidate):
                    self._try(target, other, apart)

    def _try(self, target: Target, candidate: Candidate, apart: Sequence[str]) -> _Seen:
        coverage, seen = self._coverage, self._run([candidate.spec])
        if not seen.fired:
            coverage.misses[target] += 1
        elif target not in coverage.tried:
            coverage.tried.append(target)
        if seen.broken and target.kind in apart:
            coverage.apart.setdefault(target.kind, Hit([candidate.spec], seen.broken))
        elif seen.broken:
            self._shrink_and_confirm([candidate])
        return seen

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

    def _breaks(self, specs: Sequence[str]) -> bool:
        return self._run(specs).broken is not None

    def _run(self, specs: Sequence[str]) -> _Seen:
        """Run a trial, unless it has been run."""
        left = self._deadline - time.monotonic()
        if left <= 0:
            raise _Over
        if tuple(specs) not in self._seen:
            limits = self._limits_for(specs)
            timeout = min(limits.timeout or left, left)
            result = self._trials.run(specs, Limits(timeout, limits.stall))
            verdict = result.verdict
            if verdict.outcome == Outcome.TIMEOUT and timeout == left:
                raise _Over
            self._show(specs, verdict)
            self._coverage.crashes += verdict.outcome == Outcome.CRASH
            new_ways = [self._coverage.branches.add_run(history) for history in result.attempts]
            self._seen[tuple(specs)] = _Seen(
                fired=all(fault["fired"] for fault in verdict.faults),
                took_a_new_way=any(new_ways),
                crashed=verdict.outcome == Outcome.CRASH,
                broken=replace(result, attempts=()) if verdict.outcome in BROKEN else None,
            )
        return self._seen[tuple(specs)]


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
