"""Runs in the environment's own Python, so that jobs are forked from servers that have its releases."""

from __future__ import annotations

import json
import sys
from pathlib import Path

from hangproof.model.errors import HangproofError
from hangproof.model.verdict import as_json
from hangproof.session import live
from hangproof.upgrades.cases import Case


def serve(requests: int, answers: int, reused: bool) -> None:
    """A line of JSON for each line of JSON, on pipes of their own: a `sitecustomize` may print."""
    with open(requests) as asked, open(answers, "w") as answered:
        for request in map(json.loads, asked):
            out = request["out"] and Path(request["out"])
            try:
                job = Case(**request["case"]).job(Path(request["cwd"]))
                result = live.run(job, out, home=Path.cwd(), echo=False, reused=reused)
            except HangproofError as error:
                print(json.dumps({"error": str(error)}), file=answered, flush=True)
                continue
            if result.signal:
                sys.exit(128 + result.signal)
            print(json.dumps(as_json(result.verdict)), file=answered, flush=True)
