"""Answer the supervisor's requests for stacks, even while blocked in C++ or holding the GIL."""

from __future__ import annotations

import faulthandler
import fcntl
import os
import signal
from collections.abc import Callable
from typing import Any

from hangproof.rank.anonymous import anonymous_file
from hangproof.rank.patching import wrap

# A real-time signal, as jobs and schedulers already use SIGUSR1 and SIGUSR2.
DUMP_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 7
SUFFIX = ".stacks"
_file: int | None = None
_has_fatal_signals = False


def answer_in(fd: int) -> None:
    global _file
    faulthandler.register(DUMP_SIGNAL, fd, all_threads=True)
    before, _file = _file, fd
    if _has_fatal_signals:
        record_fatal_signals()
    if before is None:
        wrap(signal, "signal", _keep_handler)
    else:
        os.close(before)


def answer_anonymously() -> None:
    """For a process that is no rank. The supervisor finds the file through /proc."""
    if _file is None:
        fd = anonymous_file(SUFFIX)
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        answer_in(fd)


def record_fatal_signals() -> None:
    """Have the run folder say where a segfault or an abort happened."""
    global _has_fatal_signals
    if _file is not None:
        _has_fatal_signals = True
        faulthandler.enable(_file, all_threads=True)


def _keep_handler(original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    """Lightning ends `fit` by restoring every signal's handler, and Python does not know of faulthandler's."""
    __tracebackhide__ = True
    if signalnum == DUMP_SIGNAL and handler == signal.SIG_DFL:
        return signal.SIG_DFL
    return original(signalnum, handler)
