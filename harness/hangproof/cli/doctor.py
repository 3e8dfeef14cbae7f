"""`hangproof doctor`."""

from __future__ import annotations

import argparse

from hangproof.cli.options import Commands
from hangproof.doctor import checks
from hangproof.model.job import Limits
from hangproof.report.doctor import as_text

_DEFAULT_TIMEOUT = 60.0


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="say what this machine can run",
        description="Say what this machine can run, and run a real all-reduce on each backend.",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=_DEFAULT_TIMEOUT,
        metavar="S",
        help=f"give each all-reduce S seconds (default: {_DEFAULT_TIMEOUT:g})",
    )
    parser.add_argument(
        "--compile",
        action="store_true",
        help="first build the faster recorder, which a long job would otherwise do",
    )
    parser.set_defaults(command=doctor)


def doctor(options: argparse.Namespace) -> int:
    limits = Limits(options.timeout, options.timeout)
    if options.compile and not checks.compile_recorder():
        return 2
    healthy = checks.examine_machine(limits, lambda finding: print(as_text(finding), flush=True))
    return 0 if healthy else 1
