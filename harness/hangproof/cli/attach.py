"""`hangproof attach`."""

from __future__ import annotations

import argparse
import sys

from hangproof.cli.options import Commands, add_out
from hangproof.cli.output import exit_status, say, tell_ci
from hangproof.report import terminal

_RISK = (
    "--inject runs code inside each rank that is safely blocked. There is a small risk that this crashes one."
)


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "attach",
        help="look into a job that is already running, and may have hung",
        description="Look into a job that was started without hangproof, and say where its ranks wait. "
        "This only reads their memory, and needs ptrace rights. The job is left running.",
    )
    parser.add_argument(
        "--inject",
        action="store_true",
        help="also fetch torch's Flight Recorder from each blocked rank, at a small risk of crashing it",
    )
    add_out(parser)
    parser.add_argument(
        "pids",
        nargs="*",
        type=int,
        metavar="PID",
        help="the job's launcher, or its ranks (default: your only distributed job)",
    )
    parser.set_defaults(command=attach)


def attach(options: argparse.Namespace) -> int:
    from hangproof.attaching import attach  # it needs psutil, which `--help` must do without

    if options.inject:
        say(_RISK)
    result = attach.attach(options.pids, options.inject, options.out)
    terminal.show(result.report, sys.stdout)
    tell_ci(result.verdict)
    return exit_status(result)
