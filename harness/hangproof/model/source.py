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
    catches: bool = False  # the header is a `try`, and an exception is what misses these lines
    is_open_ended: bool = False  # a `while` loop, or a `for` over something without an end
    is_retried: bool = False  # the body of a `try`, in a loop that goes round again only after an exception

    def holds(self, line: int) -> bool:
        return self.first <= line <= self.last


class Control(NamedTuple):
    """A condition that decides whether a line runs. One of its ways leads past the line."""

    kind: Literal["branch", "loop", "comprehension"]
    header: int
    misses_if: bool  # that way: the value of the condition. A loop's is false at its end
    loop: int = 0  # the header of the innermost loop that both are in
    is_about_rank: bool = False
    reads_counter: bool = False  # it reads the variable of that loop. Of a loop: it starts from a given count
    exit: str = ""  # the statement that it leads to: "return", "break", "continue", "raise" or "exit"
    exit_line: int = 0
    last_header: int = 0  # the innermost condition around that statement, which may be this one
    last_way: bool = False

    @property
    def ends_a_loop(self) -> bool:
        return self.kind != "branch" or (bool(self.loop) and self.exit not in ("", "continue"))


class Function(NamedTuple):
    """What the function around a line is like."""

    decorator: int = 0  # the line of its first one
    is_short: bool = False
    only_passes_on: bool = False  # it does little but make that line's call, with what it was given
    runs_callers_code: bool = False  # it is a context manager, or the line calls a function that it was given


class Sources(Protocol):
    def blocks(self, frame: Frame) -> tuple[Block, ...]:
        """The blocks around the frame's line within its function, outermost first."""

    def controls(self, frame: Frame) -> tuple[Control, ...]:
        """Those of the frame's line within its function, in the order of the source."""

    def function(self, frame: Frame) -> Function: ...

    def operand(self, frame: Frame) -> str:
        """The variable that the frame's line passes to its call, if that is plain to see."""

    def text(self, file: str, line: int) -> str | None:
        """One line of source, if it is known."""
