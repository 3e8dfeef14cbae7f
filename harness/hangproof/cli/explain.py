"""`hangproof explain`."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from pathlib import Path

from hangproof.cli.options import Commands
from hangproof.cli.output import exit_status, tell_ci
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.verdict import Outcome, as_json
from hangproof.report import terminal, text
from hangproof.runs.folder import RunFolder, is_our_page, prepare_out
from hangproof.session import pages, stored
from hangproof.session.result import Result


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "explain",
        help="judge a job's log, a stored run, or torch's Flight Recorder dumps",
        description="Judge a job's log, a stored run, or torch's Flight Recorder dumps. Several files or folders "
        "are merged as parts of one job. Neither torch nor the job's source files are needed.",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="write report.json and report.html there")
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a log, or - for standard input; a run folder or an --out folder; a dump; a folder of logs or dumps",
    )
    parser.set_defaults(command=explain)


def explain(options: argparse.Namespace) -> int:
    gc.disable()  # a large job's history is millions of objects, and none of them is garbage
    # Until it has seen a large block freed, glibc gives each ledger's buffers back to the kernel, and asks again.
    bytes(16 << 20)
    try:
        return _explain(options)
    finally:
        gc.enable()


def _explain(options: argparse.Namespace) -> int:
    out = RunFolder(options.out.absolute()) if options.out else None
    if out and os.path.lexists(out.page) and not is_our_page(out.page):
        raise UsageError(
            f"{out.page} is not a hangproof report and would be overwritten; name another folder"
        )
    result = stored.explain(options.paths, out.path if out else None)
    has_page = out or is_our_page(RunFolder(Path(result.verdict.run_dir)).page)
    hint = [] if has_page or result.verdict.outcome == Outcome.PASS else [text.ADD_OUT]
    try:
        if out:
            _write(result, out)  # first: `| head` may end us as we print
    finally:
        terminal.show([*result.report, *hint], sys.stdout)
    tell_ci(result.verdict)
    return exit_status(result)


def _write(result: Result, out: RunFolder) -> None:
    prepare_out(out.path)
    try:
        out.write_report(as_json(result.verdict))
        pages.write(result, out)
    except OSError as error:
        raise HangproofError(f"cannot write to {out.path}: {error.strerror}") from None
