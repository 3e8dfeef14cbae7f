"""Hold Ctrl-C and SIGTERM back until the job's processes are dealt with, and pass other signals on."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence

_FROM_THE_TERMINAL = (signal.SIGQUIT, signal.SIGTSTP, signal.SIGWINCH)
_FROM_OTHERS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU)


@contextlib.contextmanager
def deferred() -> Iterator[list[int]]:
    """Yield a list that grows by each signal that arrives."""
    received: list[int] = []
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
        numbers.append(signal.SIGHUP)
    with _handled(numbers, received.append):
        yield received


@contextlib.contextmanager
def passed_on(send: Callable[[int, bool], None]) -> Iterator[None]:
    """A watched command has a session of its own, so that we see Ctrl-C first. It still gets the other signals."""

    def pass_on(number: int) -> None:
        if number == signal.SIGTSTP:
            send(signal.SIGSTOP, True)  # SIGTSTP does nothing to a group without a terminal
            os.kill(os.getpid(), signal.SIGSTOP)
            send(signal.SIGCONT, True)
        else:
            send(number, number in _FROM_THE_TERMINAL)

    numbers = [n for n in (*_FROM_THE_TERMINAL, *_FROM_OTHERS) if signal.getsignal(n) != signal.SIG_IGN]
    with _handled(numbers, pass_on):
        yield


@contextlib.contextmanager
def _handled(numbers: Sequence[int], handle: Callable[[int], None]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only it can catch them
        numbers = []
    before = {number: signal.signal(number, lambda got, _: handle(got)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
