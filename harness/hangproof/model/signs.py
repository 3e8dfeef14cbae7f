"""Signs that a model's replicas are drifting apart. Each is a warning on a pass, or explains a drift that was seen.

`step` is the optimizer step, counted from 1, that a sign is first seen in. `stack` has the user's line.
"""

from __future__ import annotations

from typing import NamedTuple

from hangproof.model.frames import Stack
from hangproof.model.history import Call
from hangproof.model.replicas import Ranks, UnknownParameter


class NoReduction(NamedTuple):
    ranks: Ranks
    step: int
    under_no_sync: bool  # or else no forward pass went through DDP
    stack: Stack


class StepApart(NamedTuple):
    """Two paired reductions of gradients. The ranks that are `ahead` have made one more optimizer step."""

    behind: Ranks
    call: Call
    ahead: Ranks
    later_call: Call

    @property
    def step(self) -> int:
        return self.call.step + 1

    @property
    def stack(self) -> Stack:
        return self.call.site.stack


class UnknownToDDP(NamedTuple):
    parameters: tuple[UnknownParameter, ...]
    stack: Stack

    @property
    def step(self) -> int:
        return self.parameters[0].step


class DifferentRates(NamedTuple):
    rates: tuple[tuple[Ranks, float], ...]
    step: int
    stack: Stack


Sign = NoReduction | StepApart | UnknownToDDP | DifferentRates
