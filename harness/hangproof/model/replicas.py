"""What a rank's ledger says about the models that it shares with other ranks, and about its monitored metrics.

A `step` is the number of optimizer steps that the rank had finished. An `nth` counts for one model
alone, so it is the same on ranks that do other training besides.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from hangproof.model.frames import Stack

Ranks = tuple[int, ...]
_DIGITS = 8  # of one checksum


class Unreduced(NamedTuple):
    """The first optimizer step whose gradients DDP had not reduced."""

    step: int
    under_no_sync: bool  # or else no forward pass went through DDP
    stack: Stack


class UnknownParameter(NamedTuple):
    """One that is trained, and whose gradient DDP does not reduce."""

    name: str  # empty if it is outside the wrapped module
    shape: tuple[int, ...]
    step: int


class Rate(NamedTuple):
    step: int
    value: float


class ParameterSums(NamedTuple):
    step: int
    names: tuple[str, ...]
    sums: str

    def by_name(self) -> dict[str, str]:
        return dict(zip(self.names, _split(self.sums), strict=False))


class Batch(NamedTuple):
    step: int
    sums: str  # one for each sample
    stack: Stack  # that built its DataLoader, or else that called the model
    epoch: int  # the passes over that loader so far

    @property
    def samples(self) -> list[str]:
        return _split(self.sums)


class MetricSum(NamedTuple):
    step: int
    sum: str
    stack: Stack  # that logged it
    callback: str  # that monitors it


@dataclass
class Replica:
    """One rank's copy, or shard, of a model."""

    wrapper: str
    replicas: Ranks  # hold the same values
    data_ranks: Ranks  # should each get other data
    elements: int
    wrapped_at: Stack
    stepped_at: Stack = ()
    bypassed_at: Stack = ()  # a call of the module itself, and not of its wrapper
    styles: set[str] = field(default_factory=set)  # "join", "local SGD"
    unreduced: Unreduced | None = None
    unknown: list[UnknownParameter] = field(default_factory=list)
    rates: dict[tuple[int, str], Rate] = field(
        default_factory=dict
    )  # by nth, and the group's first parameter
    # By nth. Those of the next step's start, or else those from right after the step.
    parameters: dict[int, ParameterSums] = field(default_factory=dict)
    right_after: set[int] = field(default_factory=set)  # which of those are of the second kind
    batches: dict[int, Batch] = field(default_factory=dict)


@dataclass
class Training:
    models: dict[int, Replica] = field(default_factory=dict)  # in the order of their wrapping
    metrics: dict[tuple[str, int], MetricSum] = field(default_factory=dict)  # by name and the Trainer's step
    has_other_optimizer: bool = False  # one that trains none of those models
    is_compared: bool = False
    stopped: tuple[int, str] | None = None  # the step from which nothing is recorded here, and why


def _split(sums: str) -> list[str]:
    return [sums[at : at + _DIGITS] for at in range(0, len(sums), _DIGITS)]
