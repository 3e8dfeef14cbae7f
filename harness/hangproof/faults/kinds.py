"""Every kind of fault. docs/hunting.md describes them for users.

Effects import what only they need, as each supervisor and rank loads this table.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import math
import os
import signal
import stat
import time
from typing import Any, NoReturn

from hangproof.faults.parts import (
    FOR_GOOD,
    CorruptsRead,
    EndsData,
    FailsRead,
    Hunted,
    Judged,
    Kind,
    OnCheckpoint,
    OnCollective,
    OnProcess,
    OnValue,
    Options,
    Raises,
    RepeatsSample,
    ShiftsClock,
)

_INJECTED = "injected by hangproof"
_ERRNOS: dict[type, int] = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    TimeoutError: errno.ETIMEDOUT,
    ConnectionResetError: errno.ECONNRESET,
}


def _die(_: object) -> NoReturn:
    signal.raise_signal(signal.SIGKILL)
    raise AssertionError("SIGKILL cannot be caught")


def _segfault(_: Options) -> None:
    import ctypes
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.memset(0, 0, 1)


def _freeze(options: Options) -> None:
    import subprocess

    if options.seconds == FOR_GOOD:
        signal.raise_signal(signal.SIGSTOP)
        return
    # The waker stops us itself, so that its SIGCONT cannot come first.
    script = f"kill -STOP {os.getpid()}; sleep {options.seconds:f}; kill -CONT {os.getpid()}"
    subprocess.run(["/bin/sh", "-c", script], stdin=subprocess.DEVNULL, check=False)


def _hold_gil(options: Options) -> None:
    import ctypes

    sleep, deadline = ctypes.PyDLL(None).usleep, time.monotonic() + options.seconds
    while (left := deadline - time.monotonic()) > 0:  # a request for stacks cuts the sleep short
        sleep(int(min(left, 2000) * 1e6))


def _chosen_error(options: Options) -> BaseException:
    import pkgutil

    name, message = options.error, _INJECTED
    if not name:  # jobs look for these words
        name, message = "torch.cuda.OutOfMemoryError", f"CUDA out of memory ({_INJECTED})"
    error = (pkgutil.resolve_name(name) if "." in name else getattr(builtins, name))(message)
    if not isinstance(error, BaseException):
        raise TypeError("it is no exception")
    return error


def _read_error(options: Options, file: str) -> BaseException:
    error = _chosen_error(options)
    if isinstance(error, OSError):  # handlers look at these
        error.errno = _ERRNOS.get(type(error), errno.EIO)
        error.strerror = f"{os.strerror(error.errno)} ({_INJECTED})"
        error.args = (error.errno, error.strerror)
        if file:
            error.filename = file
    return error


def _disconnect(_: Options) -> None:
    import socket

    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if stat.S_ISSOCK(os.fstat(fd).st_mode):
                with socket.socket(fileno=os.dup(fd)) as connection:
                    if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername():
                        connection.shutdown(socket.SHUT_RDWR)


def _skewed(value: Any, options: Options) -> Any:
    size = max(abs(value), 1) if isinstance(value, float) else value.detach().abs().clamp(min=1)
    return value + options.by * size


def _always(_: Options) -> bool:
    return True


def _never_ends(options: Options) -> bool:
    return options.seconds == FOR_GOOD


KINDS = {
    "kill": Kind(OnProcess(_die), Judged(leaves_no_stack=True), hunted=None),
    "terminate": Kind(
        OnProcess(lambda _: signal.raise_signal(signal.SIGTERM)),
        Judged(leaves_no_stack=True),
        Hunted(("step",), ("",), order=80, apart=True),
    ),
    "interrupt": Kind(OnProcess(lambda _: signal.raise_signal(signal.SIGINT)), Judged(), hunted=None),
    "segfault": Kind(OnProcess(_segfault), Judged(), hunted=None),
    "exit": Kind(
        OnProcess(lambda options: os._exit(options.code)),
        Judged(leaves_no_stack=True, breaks_any_job=lambda options: options.code == 0),
        hunted=None,
        keys=("code",),
    ),
    "freeze": Kind(
        OnProcess(_freeze, pauses=True),
        Judged(leaves_no_stack=True, breaks_any_job=_never_ends),
        hunted=None,
        keys=("seconds",),
    ),
    "hold-gil": Kind(
        OnProcess(_hold_gil, pauses=True), Judged(breaks_any_job=_never_ends), hunted=None, keys=("seconds",)
    ),
    "delay": Kind(
        OnProcess(lambda options: time.sleep(options.seconds), pauses=True),
        Judged(),
        # The long delay is for jobs with short timeouts of their own.
        Hunted(
            ("lookup", "read", "checkpoint", "step", "collective"),
            ("seconds=0.05",),
            order=60,
            changes="order",
            slow_size="seconds=3",
        ),
        keys=("seconds",),
        defaults=Options(seconds=1.0),
    ),
    "raise": Kind(
        Raises(_chosen_error),
        Judged(),
        Hunted(("forward", "backward"), ("",), order=10, changes="errors"),
        keys=("error",),
    ),
    "skip": Kind(
        OnCollective(lambda call: call.skip()),
        Judged(breaks_any_job=_always, cause="skipped-collective"),
        hunted=None,
        keys=("times",),
    ),
    "duplicate": Kind(
        OnCollective(lambda call: call.make_on_copies()),
        Judged(breaks_any_job=_always, cause="extra-collective"),
        hunted=None,
        keys=("times",),
    ),
    "corrupt": Kind(
        OnCollective(lambda call: call.flip_a_bit(), needs_data=True), Judged(), hunted=None, keys=("times",)
    ),
    "disconnect": Kind(
        OnProcess(_disconnect), Judged(breaks_any_job=_always, cause="disconnected"), hunted=None
    ),
    "disk-full": Kind(
        OnCheckpoint(lambda name: OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), name)),
        Judged(),
        Hunted(("checkpoint",), ("",), order=50, changes="errors"),
        keys=("times",),
    ),
    "torn-write": Kind(OnCheckpoint(_die), Judged(leaves_no_stack=True), hunted=None),
    "nan": Kind(
        OnValue(lambda value, _: value * math.nan),
        Judged(),
        Hunted(("forward", "metric"), ("", "times=all"), order=20, changes="values"),
        keys=("times",),
    ),
    "skew": Kind(
        OnValue(_skewed),
        Judged(),
        Hunted(
            ("metric", "forward"),
            tuple(f"by={by}" for by in "1000 -1000 1000,times=all -0.9 1 -1000,times=all 0.01 -0.01".split()),
            order=30,
            changes="values",
        ),
        keys=("by", "times"),
    ),
    "short-data": Kind(EndsData(), Judged(), Hunted(("batch",), ("",), order=70, apart=True)),
    "uniform-batch": Kind(
        RepeatsSample(),
        Judged(),
        Hunted(
            ("batch", "forward"),
            ("", "sample=2", "times=all", "sample=3", "sample=2,times=all"),
            order=43,
            changes="values",
        ),
        keys=("sample", "times"),
    ),
    "read-error": Kind(
        FailsRead(_read_error),
        Judged(),
        # Never `times=all`: a job may rightly retry for as long as it takes.
        Hunted(
            ("read", "batch"),
            ("", "times=3", "error=FileNotFoundError", "error=TimeoutError"),
            order=46,
            changes="errors",
            backoff=20,
        ),
        keys=("error", "times"),
        defaults=Options(error="OSError"),
    ),
    "corrupt-file": Kind(
        CorruptsRead(),
        Judged(),
        Hunted(("read", "batch"), ("", "times=3"), order=55, changes="errors", backoff=20),
        keys=("times",),
    ),
    "clock": Kind(
        ShiftsClock(),
        Judged(),
        Hunted(
            ("step", "collective", "batch"),
            ("seconds=86400", "seconds=-86400", "seconds=100"),
            order=40,
            changes="time",
        ),
        keys=("seconds",),
        defaults=Options(seconds=86400.0),
    ),
}
