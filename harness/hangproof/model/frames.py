"""Stack frames, and whose code they are in."""

from __future__ import annotations

import re
from typing import NamedTuple, Tuple  # noqa: UP035

from hangproof.model.ownership import library_of

COPY_FOLDER = "hangproof-copy"  # a hunt may run the job in a copy, which has its absolute path below this
_COPIED = re.compile(rf"/[^=]*/{COPY_FOLDER}(?=/)")


class Frame(NamedTuple):
    file: str
    line: int
    function: str
    library: str = ""  # empty for the user's code

    @property
    def identity(self) -> tuple[str, int | str]:
        """What makes two frames the same place. Libraries branch on the rank in ways that mean nothing."""
        return (self.file, self.function if self.library else self.line)

    def is_in_standard_library(self, *files: str) -> bool:
        """Whether it is in one of these files of Python's own, each given by the end of its path."""
        return self.library == "python" and self.file.endswith(files)


Stack = Tuple[Frame, ...]  # noqa: UP006  Outermost first. Python 3.8 loads this too.


def user_frames(stack: Stack) -> Stack:
    return tuple(frame for frame in stack if not frame.library)


def innermost_user_frame(stack: Stack) -> Frame | None:
    return next((frame for frame in reversed(stack) if not frame.library), None)


def last_user_index(stack: Stack) -> int:
    """The index of the user's innermost frame, or -1."""
    return max((i for i, frame in enumerate(stack) if not frame.library), default=-1)


def without_own_frames(frames: list[Frame]) -> Stack:
    """A live stack without hangproof's frames, and those of the `python -c` that started it."""
    start = next((i for i, f in enumerate(frames) if f.library not in ("hangproof", "generated")), 0)
    return tuple(frame for frame in frames[start:] if frame.library != "hangproof")


def frame_at(file: str, line: int | None, function: str) -> Frame:
    """A frame of a file on this machine."""
    file = before_copying(file)
    return Frame(file, line or 0, function, library_of(file))


def before_copying(path: str) -> str:
    """The user's own path, for one in a hunt's copy of the working folder."""
    return _COPIED.sub("", path) if COPY_FOLDER in path else path
