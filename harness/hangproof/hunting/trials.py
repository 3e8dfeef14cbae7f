"""Run the job again and again. Each run's files go to a scratch layer that is then thrown away."""

from __future__ import annotations

import contextlib
import random
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hangproof.launch.environment import HASH_SEEDS
from hangproof.model import faults
from hangproof.model.job import Job, Limits
from hangproof.rank.variables import OVERLAY
from hangproof.session import live
from hangproof.session.result import Result


class Interrupted(BaseException):
    def __init__(self, result: Result) -> None:
        self.result = result


class Trials:
    def __init__(self, job: Job, scratch: Path, seed: int) -> None:
        self.count = 0
        self.html: bool | None = None  # for the runs that are kept
        self._scratch = scratch
        env = {
            OVERLAY: str(scratch),
            "TMPDIR": str(scratch / "tmp"),
            "TORCHINDUCTOR_CACHE_DIR": str(scratch / "compiled"),  # outlives the trials
            faults.VARIABLE: "[]",
        }
        if job.nproc:
            chance = random.Random(seed)
            env[HASH_SEEDS] = ",".join(str(chance.randrange(1, 2**32)) for _ in range(job.nproc))
        self._job = replace(job, env={**env, **job.env})

    def run(
        self, specs: Sequence[str], limits: Limits, out: Path | None = None, home: Path | None = None
    ) -> Result:
        """The run is kept only if `home` is given."""
        for name in ("upper", "hidden", "tmp", "runs"):
            shutil.rmtree(self._scratch / name, ignore_errors=True)
        (self._scratch / "tmp").mkdir()
        self.count += 1
        job, out = self._job, out if home else self._scratch / "runs"
        html = self.html if home else False
        job = replace(job, limits=limits, faults=faults.parse_all(specs))
        result = live.run(job, out, home=home, echo=False, html=html)
        if result.signal:
            raise Interrupted(result)
        return result


@contextlib.contextmanager
def trials_of(job: Job, seed: int) -> Iterator[Trials]:
    live.check(job)
    with tempfile.TemporaryDirectory(prefix="hunt-", ignore_cleanup_errors=True) as scratch:
        yield Trials(job, Path(scratch).resolve(), seed)
