"""One hunt, from a job to a Verdict."""

from __future__ import annotations

import functools
import math
import os
import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hangproof.faults.kinds import KINDS
from hangproof.hunting import candidates, replay
from hangproof.hunting.branches import Branches
from hangproof.hunting.known_failures import KnownFailures
from hangproof.hunting.search import Coverage, Search
from hangproof.hunting.trials import Interrupted, Trials, trials_of
from hangproof.model.choices import check_choice
from hangproof.model.errors import UsageError
from hangproof.model.faults import parse
from hangproof.model.job import DEFAULT_BUDGET, DEFAULT_STALL, DEFAULT_TIMEOUT, Job, Limits, check_seconds
from hangproof.model.verdict import Outcome, Verdict, as_json
from hangproof.report import hunt as report
from hangproof.runs.folder import RunFolder
from hangproof.runs.redaction import job_without_secrets
from hangproof.session import live
from hangproof.session.result import Result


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
) -> Result:
    """Search for faults that break the job. Its own faults are tried first, together."""
    seed = random.SystemRandom().randrange(10**6) if plan.seed is None else plan.seed
    with trials_of(job, seed) as trials:
        trials.html = plan.html
        try:
            return _hunt(job, plan, trials, seed, out, home, say)
        except Interrupted as interrupted:
            return interrupted.result.with_report(report.interrupted(trials.count - 1, seed))


def _hunt(
    job: Job,
    plan: Plan,
    trials: Trials,
    seed: int,
    out: Path | None,
    home: Path,
    say: Callable[[str], None],
) -> Result:
    started = time.monotonic()
    say(f"hunting for {plan.budget:g} s with --seed {seed}; first a run with no fault")
    clean = trials.run_first(Limits(plan.timeout or DEFAULT_TIMEOUT, plan.stall or DEFAULT_STALL), out, home)
    facts: dict[str, object] = {"seed": seed, "trials": 0}
    if clean.verdict.outcome != Outcome.PASS:
        return _publish(clean.with_report(report.failed_without_faults(clean.report)), facts, out)
    limits_for = functools.partial(_limits, plan, time.monotonic() - started)
    kinds = list(plan.kinds or candidates.DISTURBANCES)
    targets = candidates.targets_in(candidates.places_in(clean.attempts[0]), kinds)
    coverage = Coverage(targets, Branches(clean.attempts[0], targets))

    def show(specs: Sequence[str], verdict: Verdict) -> None:
        say(f"{time.monotonic() - started:5.1f} s  {verdict.outcome:12} {' '.join(specs)}")

    def confirm(specs: list[str]) -> Result:
        return trials.run(specs, limits_for(specs), out, home)

    known_failures, apart = KnownFailures(job, home), () if plan.kinds else candidates.APART
    counted = set(kinds) - set(apart)
    first = [[fault.spec for fault in job.faults]] if job.faults else []
    first += [
        specs for specs in known_failures.recall() if all(parse(spec).kind in counted for spec in specs)
    ]
    hit = Search(trials, coverage, limits_for, started + plan.budget, confirm, show).run(first, apart, seed)

    effort = report.Effort(trials.count - 1, time.monotonic() - started, seed)
    facts |= {"trials": effort.trials, **_coverage_json(coverage)}
    if hit:
        known_failures.add(hit.specs)

    def write_up(named: Job) -> Result:
        set_apart = [
            report.SetApart(
                kind,
                other.result.verdict.summary,
                replay.command(named, other, limits_for(other.specs)) or other.specs[0],
            )
            for kind, other in coverage.apart.items()
        ]
        if hit is None:
            covered = _covered(coverage, kinds)
            verdict = replace(clean.verdict, summary=report.nothing_found_summary(effort, covered))
            document = report.nothing_found(effort, covered, set_apart)
            return replace(clean, verdict=verdict).with_report(document)
        limits = limits_for(hit.specs)
        command, test = replay.command(named, hit, limits), replay.test(named, hit, limits)
        return hit.result.with_report(report.found(hit.result.report, effort, command, test, set_apart))

    # The user needs the real arguments to replay it, but the run folder may be passed on.
    shareable = job_without_secrets(job)
    facts |= {"replay": replay.command(shareable, hit, limits_for(hit.specs)) or None} if hit else {}
    _publish(write_up(shareable), facts, out)
    return write_up(job)


def _limits(plan: Plan, usual: float, specs: Sequence[str]) -> Limits:
    """Those of a trial. No part of it is idle for longer than the whole clean run took, unless a fault makes it."""
    hunted = [KINDS[parse(spec).kind].hunted for spec in specs]
    backoff = max((each.backoff for each in hunted if each), default=0)
    return Limits(
        plan.timeout or math.ceil(10 * usual + 20 + backoff),
        plan.stall or min(math.ceil(usual + 2 + backoff), DEFAULT_STALL),
    )


def _covered(coverage: Coverage, kinds: Sequence[str]) -> report.Covered:
    possible = {target.kind for target in coverage.targets}
    return report.Covered(
        sites=Counter(target.kind for target in coverage.tried),
        untried=list(map(_name, coverage.untried)),
        never_fired=list(map(_name, coverage.never_fired)),
        lacking={kind: candidates.DISTURBANCES[kind].points[0] for kind in kinds if kind not in possible},
        unturned=[
            report.Unturned(f"{os.path.basename(guard.file)}:{guard.line}", text, always)
            for guard, always, text in coverage.branches.unturned()
        ],
        has_paths=coverage.branches.are_recorded,
        unconfirmed=coverage.unconfirmed,
        crashes=coverage.crashes,
    )


def _coverage_json(coverage: Coverage) -> dict[str, object]:
    apart = [(hit.specs, hit.result.verdict) for hit in coverage.apart.values()]
    return {
        "covered": [_name(target) for target in coverage.tried],
        "not_covered": list(map(_name, coverage.untried)),
        "never_fired": list(map(_name, coverage.never_fired)),
        "never_turned": [
            {"file": guard.file, "line": guard.line, "function": guard.function, "always": always}
            for guard, always, _ in coverage.branches.unturned()
        ],
        "clean_crashes": coverage.crashes,
        "apart": [
            {"faults": s, "outcome": v.outcome, "cause": v.cause, "summary": v.summary} for s, v in apart
        ],
    }


def _name(target: candidates.Target) -> str:
    return f"{target.kind} at {target.place.point} ({target.place.where})"


def _publish(result: Result, facts: dict[str, object], out: Path | None) -> Result:
    with live.kept_if_possible():
        folder = RunFolder(Path(result.verdict.run_dir), out and out.absolute())
        folder.write_report({**as_json(result.verdict), "hunt": facts})
        # A later run, which confirmed nothing, may have left its page in `out`.
        folder.write_page(folder.page.read_text("utf-8") if folder.page.exists() else None)
    return result
