"""What is known of the source around a line."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol

from hangproof.model.frames import Frame


class Block(NamedTuple):
    """Lines that run as a loop's body, under a condition, or after a condition that can jump past them."""

    kind: Literal["loop", "branch", "jump"]
    header: int  # the line of the `for`, `if` or `try`; branches of one statement share it
    first: int
    last: int
    # True if running these lines is the special case (`if x == 0:`), False if missing them is.
    special: bool | None = None
    catches: bool = False  # the header is a `try`, and an exception is what misses these lines
    is_open_ended: bool = False  # a `while` loop, or a `for` over something without an end

    def holds(self, line: int) -> bool:
        return self.first <= line <= self.last


class Sources(Protocol):
    def blocks(self, frame: Frame) -> tuple[Block, ...]:
        """The blocks around the frame's line within its function, outermost first."""

    def operand(self, frame: Frame) -> str:
        """The variable that the frame's line passes to its call, if that is plain to see."""

    def text(self, file: str, line: int) -> str | None:
        """One line of source, if it is known."""
