"""A message before its rank is known, and the messages that only serve to work that out."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from hangproof.importers.logs.lines import Speaker
from hangproof.model.frames import Stack
from hangproof.model.logs import Message, Wait

MAX_RANKS = 16_384


class Event(NamedTuple):
    speaker: Speaker
    message: Message
    is_hearsay: bool = False  # it is about another process than the speaker
    is_repeat: bool = False  # torch prints it only after a first message about the same timeout
    output: int = 0  # how many lines of ordinary output came before it
    clock: int | None = None  # the second of the day, by the file's latest message of torch's

    def changed(self, **fields: Any) -> Event:
        return self._replace(message=replace(self.message, **fields))

    @property
    def is_timeout(self) -> bool:
        return isinstance(self.message, Wait) and self.message.ending == "timeout"


@dataclass(frozen=True, slots=True, kw_only=True)
class Size(Message):
    size: int
    is_of_world: bool  # or else of some group


@dataclass(frozen=True, slots=True, kw_only=True)
class Nodes(Message):
    count: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Start(Message):
    """A launcher starts its processes."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Abort(Message):
    """A rank's watchdog ends it."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Signalled(Message):
    """A launcher stops one of its processes."""

    pid: int


@dataclass(frozen=True, slots=True, kw_only=True)
class Pid(Message):
    """A line that has both a rank and its process id."""

    pid: int


@dataclass(frozen=True, slots=True, kw_only=True)
class CallStack(Message):
    """Where a rank made the call that timed out."""

    stack: Stack
