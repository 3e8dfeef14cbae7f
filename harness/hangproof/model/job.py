"""What to run, and within which limits."""

from __future__ import annotations

import math
import signal
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from hangproof.model.choices import check_choice
from hangproof.model.errors import UsageError
from hangproof.model.faults import Fault

BACKENDS = ("gloo", "nccl")
START_METHODS = ("fork", "spawn")
DEFAULT_TIMEOUT = 300.0
DEFAULT_STALL = 60.0
DEFAULT_BUDGET = 60.0
WATCH_GRACE = 10.0
MAX_LOCAL_RANKS = 128
STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM)


@dataclass(frozen=True)
class Script:
    path: str
    args: tuple[str, ...] = ()

    @property
    def words(self) -> tuple[str, ...]:
        return (self.path, *self.args)


@dataclass(frozen=True)
class Module:
    name: str
    args: tuple[str, ...] = ()

    @property
    def words(self) -> tuple[str, ...]:
        return ("-m", self.name, *self.args)


class Import(NamedTuple):
    name: str
    file: str | None = None  # that it must come from, if that is known
    values: frozenset[tuple[str, int]] = frozenset()  # checksums that its globals must have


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
    imports: tuple[Import, ...] = ()  # further modules for the fork servers, in order. Warm ones add them
    results: str | None = None  # the folder in which each rank leaves what the function returns


@dataclass(frozen=True)
class Command:
    """A program that starts ranks of its own, such as torchrun."""

    words: tuple[str, ...]


Target = Script | Module | Function  # what a Python process can run for us
Program = Script | Module | Command  # what a command line can name. `words` is how it is typed there


@dataclass(frozen=True)
class Limits:
    """Seconds for the whole job, and seconds without progress."""

    timeout: float | None = DEFAULT_TIMEOUT
    stall: float | None = DEFAULT_STALL  # None reports after the default time, and leaves the job running

    def __post_init__(self) -> None:
        for name, seconds in (("timeout", self.timeout), ("stall", self.stall)):
            if seconds is not None:
                check_seconds(name, seconds)


@dataclass(frozen=True)
class Terminal:
    """What a debugger in a rank may read and write, in place of the rank's own streams."""

    stdin: int
    stdout: int
    lock: Path  # a file that the first debugger makes. From then on the job has no time limit


@dataclass(frozen=True)
class Job:
    """A target that hangproof starts in `nproc` ranks, or runs once and watches."""

    target: Target | Command
    nproc: int | None = 2  # None if the target starts its own ranks
    backend: str | None = None
    start: str | None = None  # None forks where that is safe
    limits: Limits = field(default_factory=Limits)
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: Path = field(default_factory=Path.cwd)
    faults: tuple[Fault, ...] = ()
    gpus: int | None = 0  # how many to keep other jobs off; None for all. Our own NCCL ranks get one each
    report_only: bool = False  # never end it, whatever is found
    grace: float = 0.0  # after a proof, the seconds in which nothing must move before it is ended
    scratch: Path | None = None  # run it in a mount namespace, and keep its changes to files in this folder
    python: str = sys.executable  # the one that runs a script, a module or a function
    terminal: Terminal | None = None
    compare_ranks: bool = False

    def __post_init__(self) -> None:
        if self.nproc is not None:
            check_nproc(self.nproc)
        if self.backend is not None:
            check_choice("backend", self.backend, BACKENDS)
        if self.start is not None:
            check_choice("start method", self.start, START_METHODS)
        check_switch("compare_ranks", self.compare_ranks)

    @property
    def is_watched(self) -> bool:
        return self.nproc is None

    @property
    def gpus_to_reserve(self) -> int | None:
        return self.nproc if self.nproc and self.backend == "nccl" else self.gpus


def check_nproc(nproc: object) -> None:
    if isinstance(nproc, bool) or not isinstance(nproc, int) or not 1 <= nproc <= MAX_LOCAL_RANKS:
        raise UsageError(
            f"the number of ranks must be a whole number from 1 to {MAX_LOCAL_RANKS}, not {nproc!r}"
        )


def check_switch(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise UsageError(f"{name} must be True or False, not {value!r}")


def check_seconds(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
        raise UsageError(f"{name} must be a positive number of seconds, not {value!r}")
