"""One hunt, from a job to a Verdict."""

from __future__ import annotations

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hangproof.hunting import candidates, summary
from hangproof.hunting.memory import Memory
from hangproof.hunting.search import Coverage, Search
from hangproof.hunting.trials import Interrupted, Trials, trials_of
from hangproof.model.choices import check_choice
from hangproof.model.errors import UsageError
from hangproof.model.job import (
    DEFAULT_BUDGET,
    DEFAULT_STALL,
    DEFAULT_TIMEOUT,
    Job,
    Limits,
    check_seconds,
)
from hangproof.model.verdict import Outcome, Verdict, as_json
from hangproof.model.wording import count_of
from hangproof.runs.folder import RunFolder
from hangproof.session import live


@dataclass(frozen=True)
class Plan:
    budget: float = DEFAULT_BUDGET
    seed: int | None = None
    kinds: Sequence[str] = ()  # the only ones to try; none of them is then set apart
    timeout: float | None = None  # these two follow from the clean run, unless given
    stall: float | None = None
    html: bool | None = None

    def __post_init__(self) -> None:
        check_seconds("budget", self.budget)
        Limits(self.timeout, DEFAULT_STALL if self.stall is None else self.stall)
        if self.seed is not None and type(self.seed) is not int:
            raise UsageError(f"seed must be a whole number, not {self.seed!r}")
        check_kinds(self.kinds)


def check_kinds(kinds: object) -> None:
    if isinstance(kinds, str) or not isinstance(kinds, Sequence):
        raise UsageError(f"kinds= takes a list, as in kinds=['nan'], not {kinds!r}")
    for kind in kinds:
        check_choice("kind to hunt with", kind, candidates.DISTURBANCES)


def hunt(
    job: Job,
    plan: Plan,
    out: Path | None,
    home: Path,
    say: Callable[[str], None] = lambda _: None,
) -> live.Result:
    """The job's own faults are tried first, together."""
    seed = random.SystemRandom().randrange(10**6) if plan.seed is None else plan.seed
    with trials_of(job, seed) as trials:
        trials.html = plan.html
        try:
            return _hunt(job, plan, trials, seed, out, home, say)
        except Interrupted as interrupted:
            verdict = interrupted.result.verdict
            report = f"INTERRUPTED: the hunt was stopped after {count_of(trials.count - 1, 'run')}, with seed {seed}"
            return interrupted.result._replace(verdict=replace(verdict, report=report))


def _hunt(
    job: Job,
    plan: Plan,
    trials: Trials,
    seed: int,
    out: Path | None,
    home: Path,
    say: Callable[[str], None],
) -> live.Result:
    started = time.monotonic()
    say(f"hunting for {plan.budget:g} s with --seed {seed}; first a run with no fault")
    clean = trials.run([], Limits(plan.timeout or DEFAULT_TIMEOUT, plan.stall or DEFAULT_STALL), out, home)
    facts: dict[str, object] = {"seed": seed, "trials": 0}
    if clean.verdict.outcome != Outcome.PASS:
        report = (
            f"{clean.verdict.report}\n\nThat is with no fault, so there was nothing to hunt for. If `hangproof run` "
            "passes, native code may be missing files that the hunt keeps in its scratch layer."
        )
        return _publish(replace(clean.verdict, report=report), facts, out)
    # No part of a run is idle for longer than the whole clean run took.
    usual = time.monotonic() - started
    limits = Limits(
        plan.timeout or math.ceil(10 * usual + 20), plan.stall or min(math.ceil(usual + 2), DEFAULT_STALL)
    )
    kinds = list(plan.kinds or candidates.DISTURBANCES)
    coverage = Coverage(candidates.targets_in(candidates.places_in(clean.attempts[0]), kinds))

    def show(specs: Sequence[str], verdict: Verdict) -> None:
        say(f"{time.monotonic() - started:5.1f} s  {verdict.outcome:12} {' '.join(specs)}")

    def confirm(specs: list[str]) -> Verdict:
        return trials.run(specs, limits, out, home).verdict

    memory = Memory(job, home)
    apart = [] if plan.kinds else candidates.APART
    counted = set(kinds) - set(apart)
    recalled = [
        specs for specs in memory.recall() if all(spec.partition(":")[0] in counted for spec in specs)
    ]
    known = [[fault.spec for fault in job.faults]] * bool(job.faults) + recalled
    finding = Search(trials, coverage, limits, started + plan.budget, confirm, show).run(known, apart, seed)

    facts |= {"trials": trials.count - 1, **summary.as_json(coverage)}
    effort = (
        f"{count_of(trials.count - 1, 'trial')} in {time.monotonic() - started:.0f} s, with --seed {seed}"
    )
    if finding:
        memory.add(finding.specs)
        facts["replay"] = summary.replay_command(job, finding, limits) or None
        verdict = finding.verdict
        parts = [verdict.report, f"Found and confirmed in {effort}.", *summary.replay(job, finding, limits)]
    else:
        verdict = replace(clean.verdict, summary=f"no hang was found in {effort}")
        lines = [
            *summary.covered(coverage, kinds),
            f"Clean crashes, which are no finding: {coverage.crashes}.",
        ]
        parts = [f"PASS: {verdict.summary}", "\n".join(f"  {line}" for line in lines)]
    parts.append("\n".join(summary.apart(job, coverage, limits)))
    return _publish(replace(verdict, report="\n\n".join(filter(None, parts))), facts, out)


def _publish(verdict: Verdict, facts: dict[str, object], out: Path | None) -> live.Result:
    with live.kept_if_possible():
        folder = RunFolder(Path(verdict.run_dir), out and out.absolute())
        folder.write_report({**as_json(verdict), "hunt": facts})
        # A later run, which confirmed nothing, may have left its page in `out`.
        folder.write_page(folder.page.read_text("utf-8") if folder.page.exists() else None)
    return live.Result(verdict, 0)
