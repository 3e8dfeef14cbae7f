"""`hangproof hunt`."""

from __future__ import annotations

import argparse
import contextlib
import sys
import tempfile
from pathlib import Path

from hangproof.cli import run
from hangproof.model.errors import UsageError
from hangproof.model.faults import parse_all
from hangproof.model.job import Job, WatchedJob


def hunt(options: argparse.Namespace) -> int:
    from hypothesis.configuration import set_hypothesis_home_dir  # it is slow to import

    from hangproof.hunting import hunt as hunting

    plan = hunting.Plan(options.budget, options.seed, options.kinds, options.timeout, options.stall)
    with tempfile.TemporaryDirectory() as caches:
        set_hypothesis_home_dir(caches)
        result = hunting.hunt(_job(options), plan, options.out, Path.cwd(), _say)
    run.announce(result.verdict)
    return run.exit_status(result)


def _job(options: argparse.Namespace) -> Job | WatchedJob:
    if options.script[:1] != ["--"] or options.module:
        return run.job_of(options)
    if not options.script[1:]:
        raise UsageError("name a command after `--`, or a script without it")
    return WatchedJob(tuple(options.script[1:]), options.backend, faults=parse_all(options.faults))


def _say(line: str) -> None:
    with contextlib.suppress(OSError):
        print(line, file=sys.stderr, flush=True)
