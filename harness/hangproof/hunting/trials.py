"""Run the job again and again. Each run's files go to a scratch layer that is then thrown away."""

from __future__ import annotations

import contextlib
import os
import random
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hangproof.hunting.scratch_copy import ScratchCopy
from hangproof.launch import mount_namespace
from hangproof.launch.environment import HASH_SEEDS
from hangproof.model import faults
from hangproof.model.job import Command, Job, Limits
from hangproof.model.verdict import Outcome
from hangproof.rank.sandbox import layout
from hangproof.rank.variables import OVERLAY
from hangproof.report import hunt as report
from hangproof.session import live
from hangproof.session.result import Result

_NAMESPACE = "HANGPROOF_NAMESPACE"


class Interrupted(BaseException):
    def __init__(self, result: Result) -> None:
        self.result = result


class Trials:
    def __init__(self, job: Job, scratch: Path, seed: int) -> None:
        self.count = 0
        self.html: bool | None = None  # for the runs that are kept
        self.warnings: list[str] = []  # where the user's files are not safe
        self._scratch = scratch
        self._copy: ScratchCopy | None = None
        (scratch / layout.COMPILED).mkdir()
        env = {
            OVERLAY: str(scratch),
            "TMPDIR": str(scratch / "tmp"),
            "TORCHINDUCTOR_CACHE_DIR": str(scratch / layout.COMPILED),
            faults.VARIABLE: "[]",
        }
        if job.nproc:
            chance = random.Random(seed)
            env[HASH_SEEDS] = ",".join(str(chance.randrange(1, 2**32)) for _ in range(job.nproc))
        self._users_job = replace(job, env={**env, **job.env})
        self._may_refuse_writes = False
        self._job = self._isolate(self._users_job)

    def run_first(self, limits: Limits, out: Path | None = None, home: Path | None = None) -> Result:
        """Give the warnings, and run with no fault."""
        for warning in self.warnings:
            live.warn(warning)
        result = self.run([], limits, out, home)
        if result.verdict.outcome != Outcome.CRASH or not self._may_refuse_writes:
            return result
        self._job, self.count = self._in_a_copy(report.FAILED_IN_A_USER_NAMESPACE), 0
        live.warn(self.warnings[-1])
        return self.run([], limits, out, home)

    def run(
        self, specs: Sequence[str], limits: Limits, out: Path | None = None, home: Path | None = None
    ) -> Result:
        """The run is kept only if `home` is given."""
        for name in ("upper", "hidden", "tmp", "runs"):
            shutil.rmtree(self._scratch / name, ignore_errors=True)
        (self._scratch / "tmp").mkdir()
        if self._copy:
            self._copy.restore()
        self.count += 1
        job, out = self._job, out if home else self._scratch / "runs"
        html = self.html if home else False
        job = replace(job, limits=limits, faults=faults.parse_all(specs))
        result = live.run(job, out, home=home, echo=False, html=html)
        if result.signal:
            raise Interrupted(result)
        return result

    def _isolate(self, job: Job) -> Job:
        """The job in a mount namespace, or where that is not allowed, in a copy of its folder."""
        try:
            if os.environ.get(_NAMESPACE) == "0":
                raise mount_namespace.Unavailable(f"{_NAMESPACE} is 0")
            with mount_namespace.held(self._scratch, job.cwd) as namespace:
                self._may_refuse_writes = namespace.is_unprivileged
                if namespace.uncovered:
                    self.warnings.append(report.not_covered(namespace.uncovered))
            if isinstance(job.target, Command):
                self.warnings.append(report.STARTED_ELSEWHERE)
            return replace(job, scratch=self._scratch)
        except mount_namespace.Unavailable as error:
            return self._in_a_copy(str(error))

    def _in_a_copy(self, reason: str) -> Job:
        self._copy = ScratchCopy(self._users_job.cwd, self._scratch)
        self.warnings.append(report.in_a_copy(reason, [str(path) for path in self._copy.too_large]))
        return self._copy.moved(self._users_job)


@contextlib.contextmanager
def trials_of(job: Job, seed: int) -> Iterator[Trials]:
    live.check(job)
    with tempfile.TemporaryDirectory(prefix="hunt-", ignore_cleanup_errors=True) as scratch:
        yield Trials(job, Path(scratch).resolve(), seed)
