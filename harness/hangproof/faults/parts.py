"""What a kind of fault is made of: its effect, what the judge knows of it, and how a hunt tries it."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, Protocol

FOR_GOOD = math.inf


class Options(NamedTuple):
    """The keys of a spec that only some kinds take, with their usual defaults."""

    seconds: float = FOR_GOOD
    times: float = 1
    by: float = 1.0
    code: int = 1
    error: str = ""  # empty for torch's out-of-memory error
    sample: int = 1


class Collective(Protocol):
    """A collective that is about to be made. Unless an effect has made or skipped it, it is made afterwards."""

    @property
    def tensors(self) -> Sequence[Any]:
        """Those that carry its data."""

    def skip(self) -> None: ...

    def make_on_copies(self) -> None: ...

    def flip_a_bit(self) -> None: ...


class Effect:
    """What a fault does in the rank."""

    # The points whose data it needs. Aimed at any other, it waits for the next of the first of these.
    acts_on: ClassVar[tuple[str, ...]] = ()


@dataclass(frozen=True)
class OnProcess(Effect):
    act: Callable[[Options], object]
    pauses: bool = False  # for `seconds`, which the supervisor does not count as a stall


@dataclass(frozen=True)
class Raises(Effect):
    make_error: Callable[[Options], BaseException]


class ShiftsClock(Effect):
    """The time that the job reads jumps by `seconds`, which may be negative."""


@dataclass(frozen=True)
class OnCollective(Effect):
    acts_on = ("collective",)
    act: Callable[[Collective], object]
    needs_data: bool = False  # then it lets barriers and empty tensors pass


@dataclass(frozen=True)
class OnCheckpoint(Effect):
    """Half of the checkpoint has been written. `fail` gets the file's name, and gives the error to raise."""

    acts_on = ("checkpoint",)
    fail: Callable[[str], BaseException]


@dataclass(frozen=True)
class OnValue(Effect):
    """`change` gets each float, or tensor of floats, in a model's output or a metric."""

    acts_on = ("forward", "metric")
    change: Callable[[Any, Options], Any]


class EndsData(Effect):
    """This pass over the DataLoader ends before the batch."""

    acts_on = ("batch",)


class RepeatsSample(Effect):
    """Every sample of a batch, or every row of a model's input, becomes a copy of one of them."""

    acts_on = ("batch", "forward")


@dataclass(frozen=True)
class FailsRead(Effect):
    """Opening a file raises. `make_error` gets the file's name, which is empty if none is known."""

    acts_on = ("read", "batch")
    make_error: Callable[[Options, str], BaseException]


class CorruptsRead(Effect):
    """The job opens a damaged copy of a file."""

    acts_on = ("read", "batch")


class Judged(NamedTuple):
    """How the judge tells the fault itself from a bug that it set off."""

    leaves_no_stack: bool = False  # a rank that dies of it cannot say where it was
    breaks_any_job: Callable[[Options], bool] = lambda options: False
    cause: str | None = None  # the `Cause` that the verdict names, in place of the one that was diagnosed


class Hunted(NamedTuple):
    """How a hunt tries a kind."""

    points: tuple[str, ...]
    sizes: tuple[str, ...]  # keys for the spec, the likeliest to matter first
    order: int  # kinds with lower numbers are tried earlier
    # How it can turn a condition: by changing what is computed, by raising, through the time that is read, or
    # by letting another rank get to a file first.
    changes: Literal["values", "errors", "time", "order", ""] = ""
    slow_size: str = ""  # one that costs many trials' time, and is tried now and then
    apart: bool = False  # it breaks stock DDP and Lightning too, so it would hide every other finding
    backoff: float = 0.0  # seconds for which a correct job may sleep before it tries again


class Kind(NamedTuple):
    effect: Effect
    judged: Judged
    hunted: Hunted | None  # None for what real clusters do not do, or no job can survive
    keys: tuple[str, ...] = ()  # the fields of `Options` that a spec may set
    defaults: Options = Options()

    @property
    def acts_on(self) -> tuple[str, ...]:
        return self.effect.acts_on
