"""`hangproof run`."""

from __future__ import annotations

import argparse
from dataclasses import replace

from hangproof.cli.options import (
    Commands,
    add_compare_ranks,
    add_faults,
    add_html,
    add_launch_options,
    add_limits,
    add_target,
)
from hangproof.cli.output import announce, exit_status
from hangproof.model.errors import UsageError
from hangproof.model.faults import parse_all
from hangproof.model.job import DEFAULT_STALL, Job, Limits, Module, Script
from hangproof.session import live


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "run",
        help="launch a script as torchrun would, and judge it",
        usage="hangproof run [OPTIONS] (SCRIPT | -m MODULE) [ARGS...]",
        description="Launch a script as torchrun would, and judge it. All that follows the script is its own.",
    )
    add_launch_options(parser)
    add_limits(parser, timeout=None)
    add_html(parser)
    add_faults(parser)
    add_compare_ranks(parser)
    add_target(parser)
    parser.set_defaults(command=run)


def run(options: argparse.Namespace) -> int:
    job = replace(job_of(options), compare_ranks=options.compare_ranks)
    return exit_status(live.run(job, options.out, reused=False, announce=announce, html=options.html))


def job_of(options: argparse.Namespace) -> Job:
    limits = Limits(options.timeout, DEFAULT_STALL if options.stall is None else options.stall)
    job = Job(_target(options), options.nproc, options.backend, options.start, limits)
    return replace(job, faults=parse_all(options.faults, job.nproc))


def _target(options: argparse.Namespace) -> Script | Module:
    if options.module:
        return Module(options.module[0], tuple(options.module[1:]))
    words = options.script[1:] if options.script[:1] == ["--"] else options.script
    if not words:
        raise UsageError("name a script, or a module with -m (see `hangproof run --help`)")
    return Script(words[0], tuple(words[1:]))
