"""Run a helper program that does not outlive us."""

from __future__ import annotations

import functools
import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hangproof.rank.forkserver import processes


class Finished(NamedTuple):
    status: int | None  # None if it ran out of time
    out: str
    err: str


def run(argv: Sequence[str], timeout: float | None = None, env: Mapping[str, str] | None = None) -> Finished:
    with subprocess.Popen(
        argv,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=env,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # on Ctrl-C, we alone decide what happens to it
        preexec_fn=functools.partial(processes.die_with, os.getpid()),
    ) as child:
        try:
            out, err = child.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            return Finished(None, "", "")
        finally:
            if child.poll() is None:
                processes.send(-child.pid, signal.SIGKILL)
    return Finished(child.returncode, out, err)
