"""What a matrix runs in each environment."""

from __future__ import annotations

import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path

from hangproof.model.faults import parse_all
from hangproof.model.job import DEFAULT_STALL, Command, Job, Limits, Module, Script


@dataclass(frozen=True)
class Case:
    kind: str  # "script", "module" or "command"
    words: list[str]
    nproc: int = 2
    backend: str | None = None
    start: str | None = None
    timeout: float | None = None
    stall: float | None = None
    faults: list[str] = field(default_factory=list)
    scratch: bool = False  # it runs in an empty folder
    title: str = ""

    @property
    def name(self) -> str:
        """Its row, and its key in a baseline: all that could change the result, and no machine's path."""
        words = [word.removeprefix(os.getcwd().rstrip("/") + "/") for word in self.words]
        words[0] = os.path.normpath(words[0]) if self.kind == "script" else words[0]
        text = self.title or shlex.join(["-m", *words] if self.kind == "module" else words)
        unusual = [
            *([f"{self.nproc} ranks"] if self.nproc != 2 else []),
            *([self.backend] if self.backend not in (None, "gloo") else []),
            *self.faults,
        ]
        return f"{text} [{', '.join(map(str, unusual))}]" if unusual else text

    def job(self, cwd: Path) -> Job:
        target = (Module if self.kind == "module" else Script)(self.words[0], tuple(self.words[1:]))
        limits = Limits(self.timeout, DEFAULT_STALL if self.stall is None else self.stall)
        faults = parse_all(self.faults, self.nproc)
        return Job(target, self.nproc, self.backend, self.start, limits, cwd=cwd, faults=faults)

    def watched(self, words: list[str], env: dict[str, str], cwd: Path) -> Job:
        stall = DEFAULT_STALL if self.stall is None and self.kind != "command" else self.stall
        faults = parse_all(self.faults)
        return Job(
            Command(tuple(words)),
            None,
            self.backend,
            None,
            Limits(self.timeout, stall),
            env=env,
            cwd=cwd,
            faults=faults,
        )
