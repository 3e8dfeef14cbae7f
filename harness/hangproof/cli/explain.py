"""`hangproof explain`."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from hangproof import flow, stored
from hangproof.cli.run import exit_status
from hangproof.ledger.folder import REPORT, prepare_out, write_json
from hangproof.model.errors import HangproofError
from hangproof.model.verdict import as_json

if TYPE_CHECKING:
    from hangproof.cli.options import Commands


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "explain",
        help="judge a stored run again, or merge the folders of several nodes",
        description="Judge a stored run again. Several folders are merged as the nodes of one job.",
    )
    parser.add_argument("--out", type=Path, metavar="DIR", help="write report.json there")
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a run folder, or an --out folder"
    )
    parser.set_defaults(command=explain)


def explain(options: argparse.Namespace) -> int:
    verdict = stored.explain(options.paths, options.out and options.out.absolute())
    print(verdict.report)
    if options.out:
        report = prepare_out(options.out) / REPORT
        try:
            write_json(report, as_json(verdict))
        except OSError as error:
            raise HangproofError(f"cannot write {report}: {error.strerror}") from None
    return exit_status(flow.Result(verdict, 0))
