"""The words for what was found in a log."""

from __future__ import annotations

from hangproof.model import logs
from hangproof.report.document import Line
from hangproof.report.phrases import Words


def describe(found: logs.Found) -> Words:
    raise NotImplementedError


def describe_note(note: logs.Note) -> str:
    raise NotImplementedError


def evidence(found: logs.Found, cwd: str) -> list[Line]:
    raise NotImplementedError
