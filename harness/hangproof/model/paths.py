"""Which way a rank went at each condition and loop of the user's code."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from hangproof.model.frames import Frame

# A number, a boolean or None; or one of {"length": n}, {"shape": [...]} and {"keys": [...]}.
Value = None | bool | int | float | dict[str, object]
Line = tuple[str, int]  # a file, and the line of an `if` or a loop in it


class Way(NamedTuple):
    """One of the two ways on from a condition."""

    frame: Frame
    kind: str  # "branch", "loop", "comprehension", or "handler" for an `except`, which is only ever taken
    taken: bool  # the condition was true, or the loop made another pass
    changes_data: bool

    @property
    def line(self) -> Line:
        return (self.frame.file, self.frame.line)

    @property
    def opposite(self) -> Way:
        return self._replace(taken=not self.taken)


class Turn(NamedTuple):
    """One time that a rank took a way."""

    number: int  # counted from 1
    position: int  # the length of its ledger then, so it came before the calls with higher numbers
    way: Way
    values: Mapping[str, Value]  # of the names in the condition


class Path:
    """A rank's turns. The latest are all there, but for ways that were switched off as too frequent.

    Of the earlier ones, there is the first on each way.
    """

    def __init__(
        self,
        first_turns: Sequence[Turn] = (),
        switched_off: Mapping[Way, int] | None = None,
        latest: Callable[[], tuple[list[Turn], bool]] = lambda: ([], True),
    ) -> None:
        """`latest` gives the turns, and whether those are all. Most runs never need them decoded."""
        self.first_turns, self._switched_off, self._latest = first_turns, switched_off or {}, latest

    def __bool__(self) -> bool:
        return bool(self.first_turns)

    def between(self, start: int, end: int | None) -> list[Turn]:
        """The turns after the record with the first number, and before that with the second."""
        turns = self._decoded[0]
        first = bisect.bisect_left(turns, start, key=_position)
        return turns[first : None if end is None else bisect.bisect_left(turns, end, key=_position)]

    def is_whole_from(self, position: int) -> bool:
        return position >= self._decoded[1]

    def is_off(self, way: Way, position: int | None) -> bool:
        return way in self._switched_off and (position is None or self._switched_off[way] < position)

    def lines_with_a_way_off(self, position: int | None) -> set[Line]:
        return {way.line for way in self._switched_off if self.is_off(way, position)}

    def first_on(self, way: Way) -> Turn | None:
        return self._first_on.get(way)

    def last_on(self, way: Way, before: int | None) -> Turn | None:
        return next((turn for turn in reversed(self.between(0, before)) if turn.way == way), None)

    @cached_property
    def _first_on(self) -> dict[Way, Turn]:
        return {turn.way: turn for turn in reversed(self.first_turns)}

    @cached_property
    def _decoded(self) -> tuple[list[Turn], int]:
        """The turns, and the position from which none has been overwritten."""
        turns, are_all = self._latest()
        if are_all and turns:
            return turns, 0
        start = turns[0].position + 1 if turns else 1 << 62
        earlier = [turn for turn in self.first_turns if turn.position < start]
        return earlier + [turn for turn in turns if turn.position >= start], start


def _position(turn: Turn) -> int:
    return turn.position
