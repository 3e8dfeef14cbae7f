"""When a run gets a report.html, and writing it."""

from __future__ import annotations

import os

from hangproof.model.errors import HangproofError
from hangproof.model.verdict import Outcome
from hangproof.runs import metadata
from hangproof.runs.folder import RunFolder
from hangproof.runs.metadata import RunMetadata
from hangproof.session.result import Result

VARIABLE = "HANGPROOF_HTML"


def is_requested() -> bool:
    """Whether a run that passes gets a page too."""
    return os.environ.get(VARIABLE, "") not in ("", "0")


def is_wanted(outcome: Outcome, html: bool | None) -> bool:
    return (outcome != Outcome.PASS or is_requested()) if html is None else html


def write(result: Result, folder: RunFolder) -> None:
    """Write the result's page, or if it has none, remove that of an earlier verdict."""
    if result.page is None:
        return folder.write_page(None)
    from hangproof.report.page import render  # slow, and not needed to start a job

    try:
        described = metadata.read(result.nodes[0]) if result.nodes else RunMetadata()
    except HangproofError:  # the verdict's notes say so
        described = RunMetadata()
    return folder.write_page(render(result.page, result.verdict, described, result.nodes))
