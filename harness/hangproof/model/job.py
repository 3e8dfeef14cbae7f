"""What to run, and within which limits."""

from __future__ import annotations

import math
import signal
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hangproof.model.choices import check_choice
from hangproof.model.errors import UsageError
from hangproof.model.faults import Fault
from hangproof.model.verdict import Cause, Outcome

BACKENDS = ("gloo", "nccl")
START_METHODS = ("fork", "spawn")
DEFAULT_TIMEOUT = 300.0
DEFAULT_STALL = 60.0
DEFAULT_BUDGET = 60.0
MAX_LOCAL_RANKS = 128
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Script:
    path: str
    args: tuple[str, ...] = ()


@dataclass(frozen=True)
class Module:
    name: str
    args: tuple[str, ...] = ()


@dataclass(frozen=True)
class Function:
    """A function that a rank imports by name."""

    module: str
    qualname: str
    file: str | None
    pickled_args: bytes
    sys_path: tuple[str, ...]
    main_file: str | None = None  # where to find what was pickled from `__main__`
    loaded: tuple[str, ...] = ()  # frameworks that the caller's own process has imported


Target = Script | Module | Function


@dataclass(frozen=True)
class Limits:
    timeout: float | None = DEFAULT_TIMEOUT
    stall: float = DEFAULT_STALL

    def __post_init__(self) -> None:
        if self.timeout is not None:
            check_seconds("timeout", self.timeout)
        check_seconds("stall", self.stall)


@dataclass(frozen=True)
class Job:
    target: Target
    nproc: int = 2
    backend: str | None = None
    start: str | None = None  # None forks where that is safe
    limits: Limits = field(default_factory=Limits)
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: Path = field(default_factory=Path.cwd)
    faults: tuple[Fault, ...] = ()
    shares_gpu: bool = False  # its ranks keep their tensors on one GPU, which gloo allows

    @property
    def gpus(self) -> int:
        return self.nproc if self.backend == "nccl" else int(self.shares_gpu)

    def __post_init__(self) -> None:
        check_nproc(self.nproc)
        if self.backend is not None:
            check_choice("backend", self.backend, BACKENDS)
        if self.start is not None:
            check_choice("start method", self.start, START_METHODS)


@dataclass(frozen=True)
class WatchedJob:
    """A command, or a test, that starts ranks of its own."""

    target: tuple[str, ...] | Function
    backend: str | None = None
    timeout: float | None = None
    stall: float | None = None  # None reports a stall after the default time, and leaves the job running
    report_only: bool = False
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: Path = field(default_factory=Path.cwd)
    faults: tuple[Fault, ...] = ()
    gpus: int | None = 0  # how many to keep other jobs off; None for all that are visible

    def __post_init__(self) -> None:
        for name, seconds in (("timeout", self.timeout), ("stall", self.stall)):
            if seconds is not None:
                check_seconds(name, seconds)
        if self.backend is not None:
            check_choice("backend", self.backend, BACKENDS)


def check_nproc(nproc: object) -> None:
    if isinstance(nproc, bool) or not isinstance(nproc, int) or not 1 <= nproc <= MAX_LOCAL_RANKS:
        raise UsageError(
            f"the number of ranks must be a whole number from 1 to {MAX_LOCAL_RANKS}, not {nproc!r}"
        )


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UsageError(f"{name} must be a positive number of seconds, not {value!r}")


def check_expect(expect: object) -> None:
    if expect is not None:
        check_choice("expect= value", expect, [*Outcome, *Cause])
