"""`hangproof explain`."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from hangproof.cli.run import exit_status, tell_ci
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.verdict import Outcome, Verdict, as_json
from hangproof.report import terminal
from hangproof.runs.folder import RunFolder, is_our_page, prepare_out
from hangproof.session import live, stored
from hangproof.session.pages import Page

if TYPE_CHECKING:
    from hangproof.cli.options import Commands


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "explain",
        help="judge a stored run again, or torch's Flight Recorder dumps",
        description="Judge a stored run again, or torch's Flight Recorder dumps. Several folders are merged as "
        "the nodes of one job. Neither torch nor the job's source files are needed.",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="write report.json and report.html there")
    parser.add_argument(
        "paths",
        nargs="+",
        type=Path,
        metavar="PATH",
        help="a run folder, an --out folder, a dump, or a folder of dumps",
    )
    parser.set_defaults(command=explain)


def explain(options: argparse.Namespace) -> int:
    gc.disable()  # a large job's history is millions of objects, and none of them is garbage
    try:
        return _explain(options)
    finally:
        gc.enable()


def _explain(options: argparse.Namespace) -> int:
    out = RunFolder(options.out.absolute()) if options.out else None
    page = Page(out, wanted=True) if out else None
    if out and os.path.lexists(out.page) and not is_our_page(out.page):
        raise UsageError(
            f"{out.page} is not a hangproof report and would be overwritten; name another folder"
        )
    verdict = stored.explain(options.paths, out.path if out else None, page)
    has_page = out or is_our_page(RunFolder(Path(verdict.run_dir)).page)
    hint = "" if has_page or verdict.outcome == Outcome.PASS else "\n  Full report: add --out DIR to write it"
    try:
        if out and page:
            _write(verdict, out, page)  # first: `| head` may end us as we print
    finally:
        terminal.show(verdict.report + hint, sys.stdout)
    tell_ci(verdict)
    return exit_status(live.Result(verdict, 0))


def _write(verdict: Verdict, out: RunFolder, page: Page) -> None:
    prepare_out(out.path)
    try:
        out.write_report(as_json(verdict))
        page.write(verdict)
    except OSError as error:
        raise HangproofError(f"cannot write to {out.path}: {error.strerror}") from None
