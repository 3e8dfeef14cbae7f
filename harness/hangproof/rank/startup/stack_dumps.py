"""Have `faulthandler` write stacks: at a fatal signal, and as the supervisor's last resort before it kills a job."""

from __future__ import annotations

import faulthandler
import fcntl
import os
import signal
from collections.abc import Callable
from typing import Any

from hangproof.rank.anonymous import anonymous_file
from hangproof.rank.patching import wrap
from hangproof.rank.state import state

# A real-time signal, as jobs and schedulers already use SIGUSR1 and SIGUSR2.
DUMP_SIGNAL = getattr(signal, "SIGRTMIN", 0) + 7
SUFFIX = ".stacks"


def install() -> None:
    wrap(signal, "signal", _keep_handler)


def answer_in(fd: int) -> None:
    """Write stacks to this file from now on."""
    faulthandler.register(DUMP_SIGNAL, fd, all_threads=True)
    before, state.stacks_fd = state.stacks_fd, fd
    if state.dumps_fatal_signals:
        record_fatal_signals()
    if before is not None:
        os.close(before)


def answer_anonymously() -> None:
    """Write stacks to a file without a name, in a process that is no rank. The supervisor finds it in /proc."""
    if state.stacks_fd is None:
        fd = anonymous_file(SUFFIX)
        fcntl.fcntl(fd, fcntl.F_SETFL, os.O_APPEND)
        answer_in(fd)


def record_fatal_signals() -> None:
    """Have the run folder say where a segfault or an abort happened."""
    if state.stacks_fd is not None:
        state.dumps_fatal_signals = True
        faulthandler.enable(state.stacks_fd, all_threads=True)


def _keep_handler(original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    """Refuse to reset our signal, as Lightning does to every signal at the end of `fit`.

    It restores what `signal.getsignal` gave it. This may go if that ever reports faulthandler's handlers.
    """
    __tracebackhide__ = True
    if signalnum == DUMP_SIGNAL and handler == signal.SIG_DFL:
        return signal.SIG_DFL
    return original(signalnum, handler)
