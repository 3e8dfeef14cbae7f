"""The jobs that a matrix or a bisection runs in each environment."""

from __future__ import annotations

import os
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from hangproof.model.faults import parse_all
from hangproof.model.job import DEFAULT_STALL, Command, Job, Limits, Program, Script, check_nproc
from hangproof.model.upgrades import Versions
from hangproof.session import live


class JobOptions(NamedTuple):
    """What the command line says about every job."""

    nproc: int
    backend: str | None
    start: str | None
    timeout: float | None
    stall: float | None
    faults: Sequence[str] = ()

    def job(self, target: Program) -> Job:
        check_nproc(self.nproc)
        if isinstance(target, Command):
            faults = parse_all(self.faults)
            return Job(target, None, self.backend, limits=Limits(self.timeout, self.stall), faults=faults)
        limits = Limits(self.timeout, DEFAULT_STALL if self.stall is None else self.stall)
        faults = parse_all(self.faults, self.nproc)
        return Job(target, self.nproc, self.backend, self.start, limits, faults=faults)

    def row(self, title: str) -> str:
        """A row's name, which is also its key in a baseline. It has every option that can change a result."""
        unusual = []
        if self.nproc != 2:
            unusual.append(f"{self.nproc} ranks")
        if self.backend and self.backend != "gloo":
            unusual.append(self.backend)
        unusual += self.faults
        return f"{title} [{', '.join(unusual)}]" if unusual else title


@dataclass(frozen=True)
class Case:
    name: str
    job: Job
    in_empty_folder: bool = False
    unfit_for: Callable[[Versions], str | None] = lambda _: None  # why it is skipped on these releases


def case_for(target: Program, options: JobOptions) -> Case:
    """The user's own job. Whatever would be wrong in every environment is refused before any is built."""
    job = options.job(target)
    if isinstance(target, Script):  # a module or a program may exist only in the other environments
        live.check(job)
    # A baseline is shared, so the name has no path of this machine.
    words = [word.removeprefix(os.getcwd().rstrip("/") + "/") for word in target.words]
    if isinstance(target, Script):
        words[0] = os.path.normpath(words[0])
    return Case(options.row(shlex.join(words)), job)
