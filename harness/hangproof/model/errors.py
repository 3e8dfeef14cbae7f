"""Every exception that hangproof raises on purpose."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hangproof.model.verdict import Verdict


class HangproofError(Exception):
    """The job could not be run or read. The message names the cause."""


class UsageError(HangproofError, ValueError):
    """hangproof was called wrongly, and started nothing."""


class ImportFailed(HangproofError):
    """The job's Python could not import torch, or a framework that the job needs."""


class JobFailed(AssertionError):
    """The job did not end as expected. The message is the report."""

    def __init__(self, message: str, verdict: Verdict) -> None:
        super().__init__(message, verdict)
        self.verdict = verdict

    def __str__(self) -> str:
        return str(self.args[0])
