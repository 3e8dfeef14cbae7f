"""`hangproof watch`."""

from __future__ import annotations

import argparse
import contextlib

from hangproof.cli.options import Commands, add_backend, add_compare_ranks, add_faults, add_html, add_out
from hangproof.cli.output import announce, exit_status
from hangproof.model.errors import UsageError
from hangproof.model.faults import parse_all
from hangproof.model.job import DEFAULT_STALL, WATCH_GRACE, Command, Job, Limits
from hangproof.model.verdict import Cause, Outcome
from hangproof.session import live
from hangproof.session.on_hang import HangCommand


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "watch",
        help="run any launcher, and judge the ranks that it starts",
        usage="hangproof watch [OPTIONS] -- COMMAND...",
        description="Run a command, such as torchrun, and judge the ranks that it starts. On several "
        "machines, run it once on each, with one shared --out.",
    )
    add = parser.add_argument
    add_backend(parser)
    add("--timeout", type=float, metavar="S", help="end the job after S seconds")
    add(
        "--stall",
        type=float,
        metavar="S",
        help=f"end it after S seconds without progress (default: report after {DEFAULT_STALL:g}, and go on)",
    )
    add("--report-only", action="store_true", help="never end the job, whatever is found")
    add(
        "--on-hang",
        metavar="COMMAND",
        help="run this shell command at each hang, with the report on stdin, and report.json in $HANGPROOF_REPORT",
    )
    add_out(parser)
    add_html(parser)
    add_faults(parser)
    add_compare_ranks(parser)
    add("-n", dest="nproc", help=argparse.SUPPRESS)
    add("--start", help=argparse.SUPPRESS)
    add("words", nargs=argparse.REMAINDER, metavar="COMMAND")
    parser.set_defaults(command=watch)


def watch(options: argparse.Namespace) -> int:
    if options.nproc or options.start:
        raise UsageError("-n and --start are for `hangproof run`; under watch, the command starts the ranks")
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise UsageError("name a command, as in `hangproof watch -- torchrun --nproc-per-node 2 train.py`")
    if options.on_hang is not None and not options.on_hang.strip():
        raise UsageError("--on-hang needs a shell command, and was given an empty one")
    job = Job(
        Command(tuple(words)),
        None,
        options.backend,
        limits=Limits(options.timeout, options.stall),
        report_only=options.report_only,
        grace=WATCH_GRACE,
        faults=parse_all(options.faults),
        compare_ranks=options.compare_ranks,
    )
    with contextlib.closing(HangCommand(options.on_hang)) as on_hang:
        result = live.run(
            job,
            options.out,
            echo=None,
            announce=announce,
            when_written=on_hang.tell,
            forward_signals=True,
            html=options.html,
        )
    verdict, status = result.verdict, result.status
    if result.signal or status is None or verdict.outcome in (Outcome.HANG, Outcome.DESYNC):
        return exit_status(result)
    # Scripts around a launcher rely on its status, to requeue a job for instance.
    if status:
        return 128 - status if status < 0 else status
    found = (
        verdict.outcome != Outcome.INCONCLUSIVE
        or verdict.cause == Cause.WRONG_BACKEND
        or not all(fault["fired"] for fault in verdict.faults)
    )
    return exit_status(result) if found else 0
