"""`hangproof matrix`."""

from __future__ import annotations

import argparse
from pathlib import Path

from hangproof.cli import releases
from hangproof.cli.options import Commands
from hangproof.cli.output import say
from hangproof.model.errors import UsageError
from hangproof.report.matrix import as_text
from hangproof.upgrades import baseline, choices, environments, outputs
from hangproof.upgrades.matrix import Reference, Runner, compare
from hangproof_repros.running import for_matrix


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "matrix",
        help="run a job, or the catalogue, on several releases",
        usage=f"hangproof matrix [--with 'PACKAGE==V1,V2']... [OPTIONS] [{releases.TARGET}]",
        description="Run a job, or else the catalogue, on several releases, and show what changed. "
        "Your own environment is never changed.",
    )
    for flag, dest, metavar, purpose in (
        ("--with", "wanted", "'PACKAGE==V1,V2'", "releases to try, or `latest`; different packages multiply"),
        ("--python", "pythons", "PATH", "add an environment that exists"),
        ("-k", "patterns", "PATTERN", "run only the catalogue's scenarios that match"),
    ):
        parser.add_argument(flag, dest=dest, metavar=metavar, help=purpose, action="append", default=[])
    parser.add_argument(
        "--baseline", type=Path, metavar="FILE", help="fail only for results that are worse than these"
    )
    parser.add_argument("--save-baseline", type=Path, metavar="FILE", help="save the results, to commit them")
    releases.add_options(parser, "matrix.json, matrix.md")
    parser.set_defaults(command=matrix)


def matrix(options: argparse.Namespace) -> int:
    combinations = choices.combinations(options.wanted)
    pythons = {environments.find_python(given): given for given in options.pythons}
    case = releases.case_of(options)
    if case and options.patterns:
        raise UsageError("-k selects from the catalogue. A job's own options go after its script or command")
    cases, reference = ([case], None) if case else for_matrix(options.patterns, releases.job_options(options))
    if options.baseline:
        reference = Reference("baseline", baseline.load(options.baseline).result)
    if options.save_baseline:
        baseline.open_for_saving(options.save_baseline)
    if options.out:
        outputs.check_for_matrix(options.out)

    runner = Runner(cases, releases.runs_folder(options), say)
    columns = runner.on_all(combinations, pythons, options.base, options.pins)
    found = compare(columns, [case.name for case in cases], reference)

    print(as_text(found), flush=True)
    if options.save_baseline:
        baseline.save(options.save_baseline, [(column.versions, column.results) for column in columns])
        print(f"Saved the baseline {options.save_baseline}")
    out = options.out or outputs.default_folder()
    outputs.write_matrix(found, out)
    print(f"Also in {out / outputs.JSON} and {out / outputs.MARKDOWN}")
    return found.exit_status
