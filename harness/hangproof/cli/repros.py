"""`hangproof repros`."""

from __future__ import annotations

import argparse
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from hangproof.cli.options import add_launch_options, add_limits
from hangproof.model.errors import UsageError
from hangproof.model.job import DEFAULT_TIMEOUT, Job, Limits, Script
from hangproof.model.verdict import Verdict
from hangproof.model.wording import count_of, name_ranks
from hangproof.runs.folder import prepare_out
from hangproof.session import live
from hangproof_repros import catalogue

if TYPE_CHECKING:
    from hangproof.cli.options import Commands

_WIDTHS = (26, 6, 22, 12, 5, 0)


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("repros", help="run the catalogue of reported hangs, each beside its fix")
    add_launch_options(parser)
    add_limits(parser, timeout=DEFAULT_TIMEOUT)
    parser.add_argument("-v", "--verbose", action="store_true", help="print each report too")
    parser.add_argument("pattern", nargs="?", default="", metavar="PATTERN", help="part of a name, or a glob")
    parser.set_defaults(command=repros, stall=None)


def repros(options: argparse.Namespace) -> int:
    scenarios = select(options.pattern, catalogue.SCENARIOS)
    if options.nproc == 1:
        raise UsageError("the scenarios need at least 2 ranks")
    if all(scenario.unavailable() for scenario in scenarios):
        raise UsageError(f"{scenarios[0].name} {scenarios[0].unavailable()}")
    live.check(_job(scenarios[0], options, Path.cwd(), fixed=False))
    if options.out:
        prepare_out(options.out / scenarios[0].name / "bug")
    header = _row("scenario", "bug", "cause", "culprit", "line", "fix")
    if not options.verbose:
        print(header, flush=True)
    rows, surprises, news = [], [], []
    for scenario in scenarios:
        if reason := scenario.unavailable():
            rows.append(f"{scenario.name:{_WIDTHS[0]}} skipped: {reason}")
        else:
            verdicts = []
            for fixed in (False, True):
                result = _run(scenario, options, fixed)
                if result.signal:
                    return 128 + result.signal
                verdicts.append(result.verdict)
                if found := scenario.news(result.verdict.outcome, fixed):
                    news.append(f"News of {scenario.name}: {found}.")
                if surprise := scenario.surprise(result.verdict, fixed):
                    surprises.append(
                        f"{scenario.name}{' --fixed' * fixed}: {surprise}, but got\n{result.verdict}"
                    )
            rows.append(_result_row(scenario, *verdicts))
        if not options.verbose:
            print(rows[-1], flush=True)
    if options.verbose:
        print(header, *rows, sep="\n")
    print(*news, *surprises, sep="\n\n", end="\n\n" if news or surprises else "\n")
    print(f"{count_of(len(surprises), 'unexpected result')}. The scripts are in {catalogue.SCRIPTS}")
    return 1 if surprises else 0


def select(pattern: str, among: Sequence[catalogue.Scenario]) -> list[catalogue.Scenario]:
    if scenarios := catalogue.select(pattern, among):
        return scenarios
    names = ", ".join(scenario.name for scenario in among)
    raise UsageError(f"no scenario matches {pattern!r}; the catalogue has {names}")


def _job(scenario: catalogue.Scenario, options: argparse.Namespace, cwd: Path, fixed: bool) -> Job:
    stall = scenario.stall(fixed, options.backend) if options.stall is None else options.stall
    limits = Limits(options.timeout, stall)
    script = Script(str(scenario.script), ("--fixed",) if fixed else ())
    return Job(script, options.nproc, options.backend or "gloo", options.start, limits, cwd=cwd)


def _run(scenario: catalogue.Scenario, options: argparse.Namespace, fixed: bool) -> live.Result:
    out = options.out and options.out / scenario.name / ("fix" if fixed else "bug")
    with tempfile.TemporaryDirectory(prefix="hangproof-repro-") as scratch:
        result = live.run(_job(scenario, options, Path(scratch), fixed), out, home=Path.cwd(), echo=False)
    if options.verbose:
        script = (
            os.path.relpath(scenario.script)
            if scenario.script.is_relative_to(Path.cwd())
            else scenario.script
        )
        print(
            f"$ hangproof run -n {options.nproc} {script}{' --fixed' * fixed}\n{result.verdict}\n", flush=True
        )
    return result


def _result_row(scenario: catalogue.Scenario, bug: Verdict, fix: Verdict) -> str:
    cause = bug.cause or ("(only wrong numbers)" if scenario.cause is None else "-")
    culprit = name_ranks(bug.culprit_ranks) if bug.culprit_ranks else "-"
    return _row(
        scenario.name, bug.outcome, cause, culprit, str(bug.sites[0].line) if bug.sites else "-", fix.outcome
    )


def _row(*cells: str) -> str:
    return " ".join(str(cell).ljust(width) for cell, width in zip(cells, _WIDTHS, strict=True))
