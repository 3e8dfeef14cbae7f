"""The place in the user's code at which the ranks parted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hangproof.model.frames import Frame
from hangproof.model.paths import Value

Kind = Literal["branch", "loop", "flag", "decorator"]


class Side(NamedTuple):
    ranks: tuple[int, ...]
    # The condition was true, the loop went on, the flag was set, or the decorated function ran.
    taken: bool


@dataclass(frozen=True)
class Decision:
    kind: Kind
    frame: Frame
    sides: tuple[Side, ...]  # only one if the ranks run different code, as the two ends of a message do
    is_observed: bool
    is_a_lead: bool = False  # the ranks differed here shortly before, but it need not be why they parted
    is_about_rank: bool = False
    exit: str = ""  # the statement by which one side left, such as "break"
    exit_line: int = 0
    may_start_late: bool = False  # the loop counts from a start that the ranks need not share
    values: Mapping[str, Mapping[int, Value]] = field(default_factory=dict)  # those that differ, by rank
