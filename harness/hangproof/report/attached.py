"""The words for what was found in the stacks of a job without a ledger."""

from __future__ import annotations

from hangproof.model import attached
from hangproof.report.document import Line
from hangproof.report.phrases import Words


def describe(found: attached.Found) -> Words:
    raise NotImplementedError


def describe_note(note: attached.Note) -> str:
    raise NotImplementedError


def evidence(found: attached.Found, cwd: str) -> list[Line]:
    raise NotImplementedError
