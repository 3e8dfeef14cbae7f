"""Get pytest's main thread out of a wait for ranks that have been killed."""

from __future__ import annotations

import contextlib
import math
import signal
import threading
from time import CLOCK_MONOTONIC, clock_gettime, sleep  # tests and their plugins replace `time.monotonic`
from types import FrameType

from hangproof.launch.board import SIGNAL
from hangproof.plugin.watch import workers

_IN_ONE_WAIT = 1.5  # seconds


class Patience:
    """Says, at each of the supervisor's ticks, whether code that runs after a hang should be interrupted."""

    def __init__(self) -> None:
        self.restart(math.inf)

    def restart(self, seconds: float) -> None:
        """Code gets that long for anything but one wait for a process or a thread."""
        self._deadline = now() + seconds
        self._place: object = None
        self._there_since = 0.0

    def is_over(self, frame: FrameType | None) -> bool:
        if frame is None or not workers.is_blocked(frame):
            self._place = None
        elif (place := (frame.f_code, frame.f_lasti)) != self._place:
            self._place, self._there_since = place, now()
        return now() >= self._deadline or (
            self._place is not None and now() >= self._there_since + _IN_ONE_WAIT
        )


def now() -> float:
    return clock_gettime(CLOCK_MONOTONIC)


def at_exit() -> None:
    """Python joins threads and pools as it exits, when the supervisor has gone. So a thread ticks in its place."""
    patience, is_exiting = Patience(), threading.Event()

    def interrupt(_: int, frame: FrameType | None) -> None:
        if patience.is_over(frame):
            raise TimeoutError("hangproof: stopped waiting, as the ranks were ended after a hang")

    def start() -> None:
        signal.signal(SIGNAL, interrupt)
        is_exiting.set()

    def tick() -> None:
        while is_exiting.wait():
            sleep(_IN_ONE_WAIT)
            signal.pthread_kill(threading.main_thread().ident or 0, SIGNAL)

    # `atexit` comes after the threads are joined. concurrent.futures uses this private name for the same reason.
    with contextlib.suppress(AttributeError, RuntimeError):
        threading._register_atexit(start)  # type: ignore[attr-defined]
        threading.Thread(target=tick, name="hangproof-exit", daemon=True).start()
