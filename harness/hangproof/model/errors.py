"""The errors that say why a job could not be run or read."""


class HangproofError(Exception):
    """The job could not be run or read. The message names the cause."""


class UsageError(HangproofError, ValueError):
    """hangproof was called wrongly, and started nothing."""


class ImportFailed(HangproofError):
    """The job's Python could not import torch, or a framework that the job needs."""
