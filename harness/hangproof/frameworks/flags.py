"""Record who sets a framework's flag, such as the one that stops training. This runs in the rank."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType

from hangproof.ledger import records
from hangproof.model.frames import frame_at
from hangproof.rank.state import state


class RecordedFlag:
    """A class attribute that sees the flag being set. With no `__get__`, reading finds the instance's own value."""

    def __init__(self, label: str, name_setter: Callable[[FrameType], str] = lambda _: "") -> None:
        """A library's own line is recorded only if `name_setter` has a name for it, such as a callback's."""
        self._label, self._name_setter = label, name_setter

    def __set__(self, owner: object, value: object) -> None:
        vars(owner)[self._label.rpartition(".")[2]] = value
        caller, recorder = sys._getframe(1), state.recorder
        if not recorder or value is not True:
            return
        try:
            setter = self._name_setter(caller)
            if setter or not frame_at(caller.f_code.co_filename, 0, "").library:
                label = f"{self._label} in {setter}" if setter else self._label
                recorder.writer.write(records.STOPPING, 0, recorder.sites.at(caller, label))
        except Exception as error:
            recorder.give_up(error)
