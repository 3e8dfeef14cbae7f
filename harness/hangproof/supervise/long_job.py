"""Notice that a job has become long enough to build the compiled recorder beside it."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Callable
from typing import TYPE_CHECKING

from hangproof.model.job import Job
from hangproof.rank import variables

if TYPE_CHECKING:
    from hangproof.supervise.recorder_build import RecorderBuild

# Since the ranks formed a group. Most tests are over by then, and a build needs twice as long again to be of use.
LONG_SECONDS = 5.0
VARIABLE = "HANGPROOF_BUILD_AFTER"  # in its place, for tests
_BETWEEN_LOOKS = 1.0


class LongJob:
    """Nothing that goes wrong here reaches the job."""

    def __init__(self, job: Job, tell: Callable[[str], None] | None) -> None:
        """`tell` shows the user a line. Without it, nothing is built."""
        self._job, self._tell = job, tell
        self._build: RecorderBuild | None = None
        self._long_at: float | None = None
        # To a supervisor that watches this one, the build would look like its job's work.
        self._look_at = math.inf if os.environ.get(variables.WATCH) else -math.inf

    def update(self, now: float, recorded_rank: Callable[[], int | None]) -> None:
        """`recorded_rank` gives the pid of one of this node's ranks, if one has formed a group."""
        if self._tell is None or now < self._look_at:
            return
        self._look_at = math.inf
        with contextlib.suppress(Exception):
            if self._build is None and (pid := recorded_rank()):
                if self._long_at is None:
                    self._long_at = now + float(os.environ.get(VARIABLE) or LONG_SECONDS)
                if now >= self._long_at:
                    from hangproof.supervise.recorder_build import RecorderBuild  # short jobs never need it

                    self._build = RecorderBuild.for_rank(pid, self._job, self._tell)
                    if self._build is None:
                        return
            if self._build:
                self._build.advance()
            self._look_at = now + _BETWEEN_LOOKS

    def stop(self) -> None:
        """The job is ending, so the build can die meanwhile."""
        self._look_at = math.inf
        with contextlib.suppress(Exception):
            if self._build:
                self._build.stop()

    def close(self) -> None:
        with contextlib.suppress(Exception):
            if self._build:
                self._build.close()
