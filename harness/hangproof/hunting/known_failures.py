"""The faults that broke a job before, to try first next time."""

from __future__ import annotations

import contextlib
import hashlib
import json
from pathlib import Path

from hangproof.model import faults
from hangproof.model.errors import UsageError
from hangproof.model.job import Command, Function, Job
from hangproof.runs.folder import write_json

FORMAT = 1
_KEPT = 20


class KnownFailures:
    def __init__(self, job: Job, home: Path) -> None:
        target = job.target
        name: object = (target.module, target.qualname) if isinstance(target, Function) else target
        name = target.words if isinstance(target, Command) else name
        key = hashlib.sha256(ascii((name, job.nproc or 0)).encode()).hexdigest()[:16]
        self._file = home / ".hangproof" / "hunts" / f"{key}.json"

    def recall(self) -> list[list[str]]:
        """It is only a head start, so a file that cannot be read is passed over."""
        try:
            stored = json.loads(self._file.read_bytes())
            return [
                [fault.spec for fault in faults.parse_all(specs)] for specs in stored["failures"] if specs
            ]
        except (OSError, ValueError, KeyError, TypeError, RecursionError, UsageError):
            return []

    def add(self, specs: list[str]) -> None:
        failures = [specs, *(known for known in self.recall() if known != specs)][:_KEPT]
        with contextlib.suppress(OSError):
            self._file.parent.mkdir(parents=True, exist_ok=True)
            write_json(self._file, {"format": FORMAT, "failures": failures})
