"""What a job's log says, and what the judge finds in it."""

from __future__ import annotations

from typing import NamedTuple


class NoFailure(NamedTuple):
    lines: int


class CutLog(NamedTuple):
    file: str


Found = NoFailure
Note = CutLog
