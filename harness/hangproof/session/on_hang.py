"""Run the user's own command when a watched job hangs, for an alert or a requeue."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

from hangproof.model.verdict import Outcome
from hangproof.runs.folder import REPORT
from hangproof.session.live import warn
from hangproof.session.result import Result

VARIABLE = "HANGPROOF_REPORT"
LONGEST_WAIT = 60.0  # seconds, once the job has ended


class HangCommand:
    """A shell command that runs once for each hang, beside the supervisor."""

    def __init__(self, command: str | None) -> None:
        self._command = command
        self._started: list[subprocess.Popen[bytes]] = []
        self._last_hang: object = None

    def tell(self, result: Result) -> None:
        """Start the command, if this is a new hang. Its report must have been written."""
        outcome = result.verdict.outcome
        # After a desync that ends by itself, the job's own exit status is there to act on.
        if outcome != Outcome.HANG and not (outcome == Outcome.DESYNC and result.status is None):
            return
        # One hang may be reported several times: when it is found, when it is proven, and when it is ended.
        hang = [[log.advances for log in history.ranks.values()] for history in result.attempts]
        if self._command and hang != self._last_hang:
            self._last_hang = hang
            try:
                self._started.append(_start(self._command, result))
            except OSError as error:
                warn(f"could not run the --on-hang command: {error.strerror}")

    def close(self) -> None:
        """Wait for what has been started, and kill what takes too long."""
        deadline = time.monotonic() + LONGEST_WAIT
        try:
            for process in self._started:
                if status := process.wait(max(deadline - time.monotonic(), 0)):
                    warn(f"the --on-hang command exited with status {status}")
        except subprocess.TimeoutExpired:
            warn(f"the --on-hang command was still running {LONGEST_WAIT:g} s after the job, and was killed")
        finally:
            for process in (process for process in self._started if process.poll() is None):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def _start(command: str, result: Result) -> subprocess.Popen[bytes]:
    # A file and not a pipe, so that a command that reads nothing holds nobody up.
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="backslashreplace") as report:
        print(result.verdict.report, file=report, flush=True)
        report.seek(0)
        return subprocess.Popen(
            command,
            shell=True,
            stdin=report,
            stdout=sys.__stderr__ or subprocess.DEVNULL,  # our stdout is the job's
            env={**os.environ, VARIABLE: os.path.join(result.verdict.run_dir, REPORT)},
            start_new_session=True,
        )
