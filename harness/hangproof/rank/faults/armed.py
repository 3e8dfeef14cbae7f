"""The faults that are aimed at this rank, and how far it has come towards them."""

from __future__ import annotations

import os
from collections import Counter
from dataclasses import dataclass, field

from hangproof.faults.parts import Effect
from hangproof.model.faults import Fault


@dataclass
class ArmedFault:
    number: int  # its place among the job's faults
    fault: Fault
    effect: Effect
    is_due: bool = False  # the rank has reached its point
    times_triggered: int = 0
    repeated: dict[int, object] = field(default_factory=dict)  # the index of a sample, by its dataset's id


@dataclass
class ArmedFaults:
    faults: list[ArmedFault]
    pid: int = field(default_factory=os.getpid)  # a forked child inherits these, but is not the rank
    counts: Counter[str] = field(default_factory=Counter)  # of the points that it has passed
    polled: object = None  # the path of the latest point, if that was a lookup
    raised: list[BaseException] = field(default_factory=list)  # injected, and not yet seen to be caught
    # Kept, as dropping the Work of a send or recv would cancel it.
    unawaited: list[object] = field(default_factory=list)
