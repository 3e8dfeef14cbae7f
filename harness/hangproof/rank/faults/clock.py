"""Make the time jump, as the job's own code and its frameworks read it."""

from __future__ import annotations

import datetime
import sys
import time
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangproof.model.frames import frame_at
from hangproof.rank.state import state

_READERS = ("time", "monotonic", "perf_counter")
_KEEP_THE_REAL_TIME = ("python", "hangproof", "torch")  # their timeouts would all expire
_REAL = datetime.datetime


class _LikeTheRealOne(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, _REAL)


class _Datetime(_REAL, metaclass=_LikeTheRealOne):
    @classmethod
    def now(cls, tz: Any = None) -> Any:
        return _REAL.now(tz) + datetime.timedelta(seconds=state.clock_offset)

    @classmethod
    def utcnow(cls) -> Any:
        return cls.now(datetime.timezone.utc).replace(tzinfo=None)


def jump(seconds: float) -> None:
    state.clock_offset += seconds
    state.install_once(_replace_readers)


def _replace_readers() -> None:
    replacements: dict[int, object] = {id(_REAL): _Datetime}
    for name in _READERS:
        for reader, scale in ((getattr(time, name), 1), (getattr(time, f"{name}_ns"), 10**9)):
            replacements[id(reader)] = _Shifted(reader, scale)
    for module in list(sys.modules.values()):  # also where `from time import time` has put them
        file = vars(module).get("__file__") if type(module) is ModuleType else None
        if module in (time, datetime) or (isinstance(file, str) and not frame_at(file, 0, "").library):
            vars(module).update(
                {n: replacements[id(v)] for n, v in vars(module).items() if id(v) in replacements}
            )


class _Shifted:
    def __init__(self, reader: Callable[[], float], scale: int) -> None:
        self._reader, self._scale = reader, scale

    def __call__(self) -> float:
        now = self._reader()
        if frame_at(sys._getframe(1).f_code.co_filename, 0, "").library in _KEEP_THE_REAL_TIME:
            return now
        return now + type(now)(state.clock_offset * self._scale)
