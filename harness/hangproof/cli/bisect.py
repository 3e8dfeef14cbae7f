"""`hangproof bisect`."""

from __future__ import annotations

import argparse

from hangproof.cli import releases
from hangproof.cli.options import Commands
from hangproof.cli.output import say
from hangproof.model.errors import UsageError
from hangproof.report.bisection import as_text
from hangproof.report.escaping import printable
from hangproof.runs.folder import REPORT, prepare_out
from hangproof.upgrades import choices, outputs
from hangproof.upgrades.bisection import Bisector
from hangproof.upgrades.building import Builder


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "bisect",
        help="name the release that brought a hang in, or fixed it",
        usage=f"hangproof bisect PACKAGE FROM TO [OPTIONS] ({releases.TARGET})",
        description="Search the published releases from FROM to TO for the first on which the job ends differently.",
    )
    parser.add_argument(
        "--with",
        dest="wanted",
        action="append",
        default=[],
        metavar="'PACKAGE==V'",
        help="hold another package at one release",
    )
    releases.add_options(parser, REPORT)
    parser.set_defaults(command=bisect)


def bisect(options: argparse.Namespace) -> int:
    case = releases.case_of(options) if len(options.ends) == 3 else None
    if case is None:
        raise UsageError(
            "name a package, two releases and a job, as in `hangproof bisect pytorch-lightning 1.9.5 2.6.6 train.py`"
        )
    package = choices.package_name(options.ends[0])
    ends = [choices.version_or_latest(text) for text in options.ends[1:]]
    held, *others = choices.combinations(options.wanted)
    if others or package in held:
        raise UsageError(
            "--with holds another package at one release here; for several, use `hangproof matrix`"
        )
    out = prepare_out(options.out) if options.out else outputs.default_folder()
    builder = Builder(options.base, options.pins, say)
    found = Bisector(case, package, held, builder, releases.runs_folder(options), say).run(ends)
    print(printable(as_text(found)), flush=True)
    outputs.write_bisection(found, out)
    return 0 if found.boundary else 1
