"""`hangproof explain`."""

from __future__ import annotations

import argparse

from hangproof import flow, stored
from hangproof.cli.run import exit_status
from hangproof.ledger.folder import REPORT, prepare_out, write_json
from hangproof.model.errors import HangproofError
from hangproof.model.verdict import as_json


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
