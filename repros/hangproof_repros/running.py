"""The catalogue as jobs, for `hangproof repros` and `hangproof matrix`."""

from __future__ import annotations

import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from hangproof.model.errors import UsageError
from hangproof.model.job import Command, Job, Script
from hangproof.model.upgrades import Reproduction, Result, Versions
from hangproof.model.verdict import Verdict
from hangproof.runs.folder import prepare_out
from hangproof.session import live
from hangproof.upgrades.cases import Case, JobOptions
from hangproof.upgrades.matrix import Reference
from hangproof_repros import catalogue
from hangproof_repros.catalogue import Scenario


def check(scenarios: Sequence[Scenario], options: JobOptions, out: Path | None) -> None:
    """Refuse what would be wrong for every scenario, before any has run."""
    first = scenarios[0]
    job = _job(first, False, options)
    if all(scenario.unavailable() for scenario in scenarios):
        raise UsageError(f"{first.name} {first.unavailable()}")
    live.check(job)
    if out:
        prepare_out(out / first.name / "bug")


def reproduce(
    scenario: Scenario, options: JobOptions, out: Path | None, show: Callable[[Path, bool, Verdict], None]
) -> Reproduction:
    """Run the bug and then its fix, each in an empty folder, and compare them with what is expected."""
    result = Reproduction(scenario.name, skipped=scenario.unavailable())
    if result.skipped:
        return result
    for fixed in (False, True):
        kept_in = out and out / scenario.name / ("fix" if fixed else "bug")
        with tempfile.TemporaryDirectory(prefix="hangproof-repro-") as scratch:
            job = replace(
                _job(scenario, fixed, options), cwd=Path(scratch), compare_ranks=scenario.needs_comparing
            )
            ran = live.run(job, kept_in, home=Path.cwd(), echo=False)
        show(scenario.script, fixed, ran.verdict)
        if ran.signal:
            sys.exit(128 + ran.signal)
        result.verdicts.append(ran.verdict)
        if expectation := scenario.unmet_expectation(ran.verdict, fixed):
            result.unexpected.append((scenario.row(fixed), expectation, ran.verdict))
    result.fixed_upstream = scenario.fixed_upstream(result.verdicts[0].outcome, fixed=False)
    return result


def for_matrix(patterns: Sequence[str], options: JobOptions) -> tuple[list[Case], Reference]:
    """The bugs and fixes that match, or else today's for torch and Lightning, with their known results."""
    chosen = {scenario for pattern in patterns for scenario in catalogue.select(pattern, catalogue.ALL)}
    rows = {
        options.row(scenario.row(fixed)): (scenario, fixed)
        for scenario in catalogue.ALL
        if scenario in (chosen or [each for each in catalogue.SCENARIOS if not each.needs_package])
        for fixed in (False, True)
    }
    cases = [
        Case(name, _job(scenario, fixed, options), in_empty_folder=True, unfit_for=scenario.unfit_for)
        for name, (scenario, fixed) in rows.items()
    ]
    if not cases[0].job.is_watched:
        live.check(cases[0].job)

    def known(row: str, versions: Versions) -> Result | None:
        scenario, fixed = rows[row]
        return scenario.known(fixed, versions)

    return cases, Reference("catalogue", known)


def _job(scenario: Scenario, fixed: bool, options: JobOptions) -> Job:
    if options.nproc == 1:
        raise UsageError("the scenarios need at least 2 ranks")
    stall = scenario.stall(fixed, options.backend) if options.stall is None else options.stall
    script, args = str(scenario.script), ("--fixed",) if fixed else ()
    target = Command(("python", script, *args)) if scenario.launches_itself else Script(script, args)
    return options._replace(backend=options.backend or "gloo", stall=stall).job(target)
