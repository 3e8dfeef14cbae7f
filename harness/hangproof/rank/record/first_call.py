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
from hangproof.rank.record.accelerators import Accelerator
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state

# No CUDA call is made before this. A graph capture, which forbids them, begins only on an idle device.
_LOOK_SECONDS = 0.5


class FirstCall:
    def __init__(
        self, recorder: Recorder, accelerator: Accelerator, number: int, is_reached: Callable[[], bool]
    ) -> None:
        self.is_queued = self.is_over = False
        self._recorder, self._accelerator = recorder, accelerator
        self._number, self._is_reached = number, is_reached
        threading.Thread(target=self._follow, name="hangproof-first-call", daemon=True).start()

    def _follow(self) -> None:
        started = False
        with contextlib.suppress(Exception):  # then nothing is known, and nothing is claimed
            while self._is_unfinished_after_a_while():
                if not started and self._recorder.capture is None and self._is_reached():
                    started = True
                    self._recorder.note(records.STARTED, index=self._number)
        if started and state.recorder is self._recorder:
            self._recorder.note(records.FINISHED)

    def _is_unfinished_after_a_while(self) -> bool:
        time.sleep(_LOOK_SECONDS)
        if self.is_over or state.recorder is not self._recorder:
            return False
        return not self.is_queued or self._accelerator.has_finished_a_call() is False
