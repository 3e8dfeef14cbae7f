"""`hangproof watch`."""

from __future__ import annotations

import argparse

from hangproof import flow
from hangproof.cli.run import announce, exit_status
from hangproof.model.errors import UsageError
from hangproof.model.faults import parse_all
from hangproof.model.job import WatchedJob
from hangproof.model.verdict import Cause, Outcome


def watch(options: argparse.Namespace) -> int:
    if options.nproc or options.start:
        raise UsageError("-n and --start are for `hangproof run`; under watch, the command starts the ranks")
    words = options.words[1:] if options.words[:1] == ["--"] else options.words
    if not words:
        raise UsageError("name a command, as in `hangproof watch -- torchrun --nproc-per-node 2 train.py`")
    job = WatchedJob(
        tuple(words),
        options.backend,
        options.timeout,
        options.stall,
        options.report_only,
        faults=parse_all(options.faults),
    )
    result = flow.watch_job(job, options.out, announce=announce, stands_for_command=True)
    verdict, status = result.verdict, result.status
    if result.signal or status is None or verdict.outcome in (Outcome.HANG, Outcome.DESYNC):
        return exit_status(result)
    # Scripts around a launcher rely on its status, to requeue a job for instance.
    if status:
        return 128 - status if status < 0 else status
    found = (
        verdict.outcome != Outcome.INCONCLUSIVE
        or verdict.cause == Cause.WRONG_BACKEND
        or not all(fault["fired"] for fault in verdict.faults)
    )
    return exit_status(result) if found else 0
