"""Faults that happen to the whole process."""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import os
import pkgutil
import resource
import signal
import socket
import stat
import subprocess
import time

import torch

from hangproof.model.faults import FOR_GOOD, Fault
from hangproof.rank import recorder as recording
from hangproof.rank.faults import clock

PAUSES = ("delay", "freeze", "hold-gil")
INJECTED = "injected by hangproof"
_SIGNALS = {"kill": signal.SIGKILL, "terminate": signal.SIGTERM, "interrupt": signal.SIGINT}


def happen(fault: Fault) -> None:
    __tracebackhide__ = True
    if fault.kind in _SIGNALS:
        signal.raise_signal(_SIGNALS[fault.kind])
    elif fault.kind == "segfault":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.memset(0, 0, 1)
    elif fault.kind == "exit":
        os._exit(fault.code)
    elif fault.kind == "disconnect":
        _disconnect()
    else:
        timed = {"delay": time.sleep, "freeze": _freeze, "hold-gil": _hold_gil, "clock": clock.jump}
        timed[fault.kind](fault.seconds)


def exception(name: str) -> BaseException | None:
    if not name:  # jobs look for these words
        return torch.cuda.OutOfMemoryError(f"CUDA out of memory ({INJECTED})")
    try:
        error = (pkgutil.resolve_name(name) if "." in name else getattr(builtins, name))(INJECTED)
        if isinstance(error, BaseException):
            return error
        raise TypeError("it is no exception")
    except Exception as problem:
        recording.warn(f"cannot raise {name} ({problem})")
        return None


def _freeze(seconds: float) -> None:
    if seconds == FOR_GOOD:
        signal.raise_signal(signal.SIGSTOP)
        return
    # The waker stops us itself, so that its SIGCONT cannot come first.
    script = f"kill -STOP {os.getpid()}; sleep {seconds:f}; kill -CONT {os.getpid()}"
    subprocess.run(["/bin/sh", "-c", script], stdin=subprocess.DEVNULL, check=False)


def _hold_gil(seconds: float) -> None:
    sleep, deadline = ctypes.PyDLL(None).usleep, time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:  # a request for stacks cuts the sleep short
        sleep(int(min(left, 2000) * 1e6))


def _disconnect() -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                with socket.socket(fileno=os.dup(fd)) as connection:
                    if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername():
                        connection.shutdown(socket.SHUT_RDWR)
