"""The supervisor that a rank starts under HANGPROOF_MONITOR. Its stderr is that rank's."""

from __future__ import annotations

import contextlib
import os
import socket
import sys
from pathlib import Path

import psutil

from hangproof.cli import output
from hangproof.launch.monitored import MonitoredRanks
from hangproof.model.errors import HangproofError
from hangproof.model.job import Command, Job, Limits
from hangproof.model.verdict import Cause
from hangproof.rank.variables import MONITOR
from hangproof.report.escaping import printable
from hangproof.runs.folder import RunFolder, replacing
from hangproof.session import live
from hangproof.session.result import Result


def main() -> None:
    """The arguments are a listening socket, the link to make, and the pid of the job's first Python."""
    listener, link = socket.socket(fileno=int(sys.argv[1])), Path(sys.argv[2])
    try:
        job = Job(Command(_command_of(int(sys.argv[3]))), None, limits=Limits(None, None), report_only=True)
        folder = RunFolder.create(link.parent, job.cwd)
        target = str(folder.ledgers.relative_to(link.parent))
        with replacing(link) as partial:
            partial.symlink_to(target)
    except (HangproofError, OSError) as error:
        live.warn(printable(f"{MONITOR}: {error}; the job goes on unrecorded"))
        sys.exit(2)
    if os.fork():  # so that we are not the rank's child: it may wait for those, or kill them
        os._exit(0)
    try:
        live.follow(job, folder, MonitoredRanks(job, folder, listener), _announce)
    except HangproofError as error:
        live.warn(printable(f"{MONITOR}: {error}"))
    finally:
        with contextlib.suppress(OSError):
            if (
                os.readlink(link) == target
            ):  # or else the ranks have been restarted, and have a new supervisor
                link.unlink()
    os._exit(0)  # at once: the job's launcher has taken the link's end for ours


def _command_of(pid: int) -> tuple[str, ...]:
    try:
        return tuple(psutil.Process(pid).cmdline())
    except psutil.Error:
        return ()


def _announce(result: Result) -> None:
    if result.verdict.cause != Cause.NO_PROCESS_GROUP:  # the variable may be set for every program
        output.announce(result)
