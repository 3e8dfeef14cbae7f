"""`hangproof repros`."""

from __future__ import annotations

import argparse
from pathlib import Path

from hangproof.cli.options import Commands, add_launch_options, add_limits
from hangproof.model.job import DEFAULT_TIMEOUT
from hangproof.model.verdict import Verdict
from hangproof.report import catalogue as report
from hangproof.upgrades.cases import JobOptions
from hangproof_repros import catalogue, running


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser("repros", help="run the catalogue of reported hangs, each beside its fix")
    add_launch_options(parser)
    add_limits(parser, timeout=DEFAULT_TIMEOUT)
    parser.add_argument("-v", "--verbose", action="store_true", help="print each report too")
    parser.add_argument("pattern", nargs="?", default="", metavar="PATTERN", help="part of a name, or a glob")
    parser.set_defaults(command=repros, stall=None)


def repros(options: argparse.Namespace) -> int:
    scenarios = catalogue.select(options.pattern)
    job_options = JobOptions(options.nproc, options.backend, options.start, options.timeout, options.stall)
    running.check(scenarios, job_options, options.out)

    def show(script: Path, fixed: bool, verdict: Verdict) -> None:
        if options.verbose:
            print(report.transcript(options.nproc, script, fixed, verdict), flush=True)

    # The table grows as the jobs end, unless their reports would come between its rows.
    if not options.verbose:
        print(report.header(), flush=True)
    results = []
    for scenario in scenarios:
        results.append(running.reproduce(scenario, job_options, options.out, show))
        if not options.verbose:
            print(report.row(results[-1]), flush=True)
    if options.verbose:
        print(report.header(), *map(report.row, results), sep="\n")
    print(report.conclusion(results, catalogue.SCRIPTS))
    return 1 if any(result.unexpected for result in results) else 0
