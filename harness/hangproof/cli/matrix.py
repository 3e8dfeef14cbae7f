"""`hangproof matrix`."""

from __future__ import annotations

import argparse
import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

from hangproof.cli import releases, repros
from hangproof.cli.options import add_target
from hangproof.model.errors import UsageError
from hangproof.upgrades import baseline, choices, environments, files, running, table
from hangproof.upgrades.cases import Case
from hangproof.upgrades.matrix import Matrix, Reference, Runner
from hangproof.upgrades.results import Versions
from hangproof_repros import catalogue

if TYPE_CHECKING:
    from hangproof.cli.options import Commands

_JSON, _MARKDOWN = "matrix.json", "matrix.md"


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
    add_target(parser)
    parser.set_defaults(command=matrix)


def matrix(options: argparse.Namespace) -> int:
    combinations = choices.combinations(options.wanted)
    pythons = {environments.find_python(given): given for given in options.pythons}
    case = releases.case_of(options)
    if case and options.patterns:
        raise UsageError("-k selects from the catalogue. A job's own options go after its script or command")
    cases = [case] if case else _catalogue(options)
    reference: Reference | None = None if case else _known_to_the_catalogue(cases)
    if options.baseline:
        reference = baseline.load(options.baseline).result
    if options.save_baseline:
        baseline.open_for_saving(options.save_baseline)
    if options.out:
        _check_outputs(options.out)

    runner = Runner(cases, releases.runs_folder(options), releases.say)
    runner = runner if case else dataclasses.replace(runner, unfit=_unfit)
    with running.interruptible():
        if options.wanted:
            builder = releases.builder_of(options)
            columns = [runner.on_releases(builder, wanted) for wanted in combinations]
        else:
            columns, own = [], environments.find_python(options.base)
            pythons = {own: options.base or "installed"} | pythons
        columns += [runner.on_python(python, name) for python, name in pythons.items()]

    found = Matrix(columns, [case.name for case in cases], reference)
    known_as = "the baseline" if options.baseline else "the catalogue"
    print(table.as_text(found, known_as), flush=True)
    if options.save_baseline:
        baseline.save(options.save_baseline, [(column.versions, column.results) for column in columns])
        print(f"Saved the baseline {options.save_baseline}")
    out = options.out or releases.default_out()
    files.write_text(out / _JSON, json.dumps(table.as_json(found), indent=1) + "\n")
    files.write_text(out / _MARKDOWN, table.as_markdown(found, known_as))
    print(f"Also in {out / _JSON} and {out / _MARKDOWN}")
    return found.exit_status


def _check_outputs(out: Path) -> None:
    for name, mark in ((_JSON, '"exit_status"'), (_MARKDOWN, table.TITLE)):
        files.check_writable(out / name)
        if (out / name).exists() and mark not in files.read_text(out / name, "file")[:100]:
            raise UsageError(f"{out / name} is not hangproof's and would be overwritten; name another folder")


def _catalogue(options: argparse.Namespace) -> list[Case]:
    if options.nproc == 1:
        raise UsageError("the scenarios need at least 2 ranks")
    chosen = {
        scenario for pattern in options.patterns or [""] for scenario in repros.select(pattern, catalogue.ALL)
    }
    if not options.patterns:
        chosen -= set(catalogue.HISTORICAL)
    cases = []
    for scenario in (scenario for scenario in catalogue.ALL if scenario in chosen):
        for fixed in (False, True):
            kind, launcher = ("command", ["python"]) if scenario.launches_itself else ("script", [])
            case = releases.with_options(
                options, kind, [*launcher, str(scenario.script), *["--fixed"] * fixed]
            )
            stall = scenario.stall(fixed, options.backend) if options.stall is None else options.stall
            title, backend = scenario.row(fixed), options.backend or "gloo"
            cases.append(dataclasses.replace(case, backend=backend, stall=stall, scratch=True, title=title))
    releases.check(cases[0])
    return cases


def _unfit(case: Case, versions: Versions) -> str | None:
    return catalogue.of_row(case.title)[0].unfit_for(versions)


def _known_to_the_catalogue(cases: list[Case]) -> Reference:
    rows = {case.name: catalogue.of_row(case.title) for case in cases}
    return lambda row, versions: rows[row][0].known(rows[row][1], versions)
