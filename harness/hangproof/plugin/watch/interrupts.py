"""Get pytest's main thread out of a wait for ranks that have been killed."""

from __future__ import annotations

import contextlib
import math
import os
import signal
import threading
from collections.abc import Callable
from time import CLOCK_MONOTONIC, clock_gettime, sleep  # tests and their plugins replace `time.monotonic`
from types import FrameType

from hangproof.launch.board import SIGNAL
from hangproof.model.ownership import library_of
from hangproof.plugin.watch import workers
from hangproof.rank.patching import wrap_builtin

_IN_ONE_WAIT = 1.5  # seconds: three ticks in a row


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
        """A library that is at work is not interrupted, as it may hold a lock."""
        if frame is None:
            return False
        if (place := (frame.f_code, frame.f_lasti)) != self._place:
            self._place, self._there_since = place, now()
        is_waiting, is_late = now() >= self._there_since + _IN_ONE_WAIT, now() >= self._deadline
        if is_waiting:
            return is_late or workers.is_blocked(frame)
        return is_late and not library_of(frame.f_code.co_filename)


def now() -> float:
    return clock_gettime(CLOCK_MONOTONIC)


def ignore_own_launcher() -> None:
    """For a pytest that is a rank itself. Lightning's launcher has a thread that kills it when another rank dies."""
    wrap_builtin(os, "kill", _unless_aimed_at_pytest)


def _unless_aimed_at_pytest(original: Callable[[int, int], None], pid: int, number: int) -> None:
    __tracebackhide__ = True
    is_main = threading.current_thread() is threading.main_thread()
    if is_main or pid != os.getpid() or number not in (signal.SIGTERM, signal.SIGKILL):
        original(pid, number)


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
