"""The errors that say why a job could not be run or read."""


class HangproofError(Exception):
    """The job could not be run or read. The message names the cause."""


class UsageError(HangproofError, ValueError):
    """hangproof was called wrongly, and started nothing."""


class ImportFailed(HangproofError):
    """The job's Python could not import torch, or a framework that the job needs."""

    def __init__(self, message: str, *modules: str) -> None:
        """`modules` are those to blame, among the ones that a fork server imported only to save time."""
        super().__init__(message)
        self.modules = modules
