"""Run a helper program that does not outlive us."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import subprocess
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hangproof.rank.forkserver import processes


class Finished(NamedTuple):
    status: int | None  # None if it ran out of time
    out: str
    err: str


@contextlib.contextmanager
def started(argv: Sequence[str], **options: Any) -> Iterator[subprocess.Popen[str]]:
    """In a session of its own: on Ctrl-C, we alone decide what happens to it."""
    child = subprocess.Popen(
        argv,
        **{"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        encoding="utf-8",
        errors="replace",
        start_new_session=True,
        preexec_fn=functools.partial(processes.die_with, os.getpid()),
    )
    with child:
        try:
            yield child
        finally:
            if child.poll() is None:
                processes.send(-child.pid, signal.SIGKILL)


def run(argv: Sequence[str], timeout: float | None = None, **options: Any) -> Finished:
    with started(argv, **options) as child:
        try:
            out, err = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return Finished(None, "", "")
    return Finished(child.returncode, out, err)


def last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2].strip()[:500]
