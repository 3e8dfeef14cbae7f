"""Follow a rank's first collective on a GPU until it ends.

A host spins in the same way behind a long kernel and behind a collective that will never end. Only the
device knows which it is, and the first collective is where a broken machine shows.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable

from hangproof.ledger import records
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state

_LOOK_SECONDS = 0.05  # torch's watchdog asks the device as often, so no new kind of CUDA call is made
_LOOKS_UNTIL_SLOW = 10


class FirstCall:
    def __init__(self, recorder: Recorder, number: int, is_reached: Callable[[], bool]) -> None:
        self._recorder, self._number, self._is_reached = recorder, number, is_reached
        self._has_ended: Callable[[], bool] = lambda: False  # until it is queued
        self._is_over = False
        self._asking = threading.RLock()
        recorder.before_capture = self.stop  # any question to the device would spoil the capture
        threading.Thread(target=self._follow, name="hangproof-first-call", daemon=True).start()

    def queued(self, has_ended: Callable[[], bool]) -> None:
        self._has_ended = has_ended

    def stop(self) -> None:
        """Once this returns, the device is asked nothing more."""
        with self._asking:
            self._is_over = True

    def _follow(self) -> None:
        looks, started = 0, False
        with contextlib.suppress(Exception):  # then nothing is known, and nothing is claimed
            while True:
                time.sleep(_LOOK_SECONDS)
                looks += 1
                with self._asking:
                    if self._is_over or state.recorder is not self._recorder or self._has_ended():
                        break
                    if not started and looks >= _LOOKS_UNTIL_SLOW and self._is_reached():
                        started = True
                        self._recorder.note(records.STARTED, index=self._number)
        if started and state.recorder is self._recorder:
            self._recorder.note(records.FINISHED)
