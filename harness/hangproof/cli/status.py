"""`hangproof status`."""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

from hangproof.cli.options import Commands
from hangproof.report import terminal
from hangproof.report.document import joined
from hangproof.report.status import render
from hangproof.session.status import running_jobs


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "status",
        help="show what each rank of a running job is doing",
        description="Show each rank's step, rate, current call and time waiting, for a job that runs under "
        "`hangproof run`, `hangproof watch` or HANGPROOF_MONITOR. The job does not notice.",
    )
    parser.add_argument(
        "path",
        nargs="?",
        type=Path,
        metavar="PATH",
        help="a run folder or an --out folder (default: the jobs started here, or else all of yours)",
    )
    parser.set_defaults(command=status)


def status(options: argparse.Namespace) -> int:
    terminal.show(joined(render(job, os.getcwd()) for job in running_jobs(options.path)), sys.stdout)
    return 0
