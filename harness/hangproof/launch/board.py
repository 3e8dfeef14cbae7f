"""A page of memory that pytest shares with its supervisor. Tests without ranks cost only a few writes to it."""

from __future__ import annotations

import json
import mmap
import os
import signal
import struct

from hangproof.model.suite import Settings, Step
from hangproof.rank.anonymous import anonymous_file

SUFFIX = ".board"
SIGNAL = signal.SIGURG  # to pytest. By default it does nothing, so a test that resets the handlers is safe
_SIZE = 1 << 15
_HAS_SUPERVISOR, _HAS_JOBS, _WANTS_TICKS = range(3)  # a byte each
_STEP_AT, _SETTINGS_AT = 8, 1 << 12
_STEP = struct.Struct("QQ2048sQd?")


class _Flag:
    def __init__(self, offset: int) -> None:
        self._offset = offset

    def __get__(self, board: Board, _: type) -> bool:
        return bool(board.memory[self._offset])

    def __set__(self, board: Board, value: bool) -> None:
        board.memory[self._offset] = value


class Board:
    has_supervisor = _Flag(_HAS_SUPERVISOR)
    has_jobs = _Flag(_HAS_JOBS)  # or verdicts that pytest has yet to fetch
    wants_ticks = _Flag(
        _WANTS_TICKS
    )  # a signal each second, as pytest may be waiting for ranks that are dead

    def __init__(self, fd: int) -> None:
        """This takes the descriptor over. The mapping keeps a copy of it, which the supervisor finds in /proc."""
        self.memory = mmap.mmap(fd, _SIZE)
        os.close(fd)

    @classmethod
    def create(cls, name: str, settings: Settings) -> Board:
        fd = anonymous_file(name + SUFFIX)
        os.ftruncate(fd, _SIZE)
        os.pwrite(fd, json.dumps(settings).encode(), _SETTINGS_AT)
        return cls(fd)

    def close(self) -> None:
        self.memory.close()

    @property
    def settings(self) -> Settings:
        return Settings(*json.loads(self.memory[_SETTINGS_AT:].rstrip(b"\0")))

    @property
    def step(self) -> Step:
        before = None
        while (stored := _STEP.unpack_from(self.memory, _STEP_AT)) != before:  # it may be half written
            before = stored
        number, test, nodeid, *rest = stored
        return Step(number, test, nodeid.rstrip(b"\0").decode(errors="replace"), *rest)

    @step.setter
    def step(self, step: Step) -> None:
        packed = _STEP.pack(step.number, step.test, step.nodeid.encode(errors="replace"), *step[3:])
        self.memory[_STEP_AT : _STEP_AT + _STEP.size] = packed
