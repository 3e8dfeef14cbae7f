"""`hangproof hunt`."""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

from hangproof.cli import run
from hangproof.cli.options import Commands, add_faults, add_html, add_launch_options, add_out, add_target
from hangproof.cli.output import announce, exit_status, say
from hangproof.model.errors import UsageError
from hangproof.model.faults import parse_all
from hangproof.model.job import DEFAULT_BUDGET, Command, Job


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "hunt",
        help="search for a fault that makes a passing job hang",
        usage="hangproof hunt [OPTIONS] (SCRIPT [ARGS...] | -m MODULE [ARGS...] | -- COMMAND...)",
        description="Run a job again and again, each time with one of the disturbances that real clusters and "
        "real data produce, until it hangs. Its writes go to a scratch folder.",
    )
    add = parser.add_argument
    add(
        "--budget",
        type=float,
        default=DEFAULT_BUDGET,
        metavar="SECONDS",
        help=f"how long to search (default: {DEFAULT_BUDGET:g})",
    )
    add("--seed", type=int, metavar="S", help="repeat an earlier hunt")
    add(
        "--kind",
        dest="kinds",
        action="append",
        default=[],
        metavar="KIND",
        help="try only this kind; may be repeated",
    )
    add_launch_options(parser)
    add(
        "--timeout",
        type=float,
        metavar="S",
        help="for each trial (default: from the length of the clean run)",
    )
    add("--stall", type=float, metavar="S", help="for each trial (default: from the length of the clean run)")
    add_out(parser)
    add_html(parser)
    add_faults(parser, "try this fault first")
    add_target(parser)
    parser.set_defaults(command=hunt)


def hunt(options: argparse.Namespace) -> int:
    from hypothesis.configuration import set_hypothesis_home_dir  # it is slow to import

    from hangproof.hunting import hunt as hunting

    plan = hunting.Plan(
        options.budget, options.seed, options.kinds, options.timeout, options.stall, options.html
    )
    with tempfile.TemporaryDirectory() as caches:
        set_hypothesis_home_dir(caches)
        result = hunting.hunt(_job(options), plan, options.out, Path.cwd(), say)
    announce(result)
    return exit_status(result)


def _job(options: argparse.Namespace) -> Job:
    if options.script[:1] != ["--"] or options.module:
        return run.job_of(options)
    if not options.script[1:]:
        raise UsageError("name a command after `--`, or a script without it")
    return Job(Command(tuple(options.script[1:])), None, options.backend, faults=parse_all(options.faults))
