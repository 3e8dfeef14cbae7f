"""`breakpoint()` in a rank: pytest's process lends its terminal, and the ranks take turns at it."""

from __future__ import annotations

import contextlib
import fcntl
import io
import os
import pdb
import sys
import termios
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pytest

from hangproof.model.job import Terminal
from hangproof.rank.forkserver.protocol import TERMINAL
from hangproof.rank.patching import wrap

# Seconds for which a rank keeps its turn after a `next`. If that takes longer, it may be waiting for the others.
_FOR_A_STEP = 0.5


@contextlib.contextmanager
def lent(config: pytest.Config, lock: Path) -> Iterator[Terminal | None]:
    """In pytest's process: its stdin and stdout as they are without capturing. None if one is closed."""
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    fds: list[int] = []
    with contextlib.ExitStack() as undo:
        if capture:
            capture.suspend_global_capture(in_=True)
        with contextlib.suppress(OSError):
            for number in (0, 1):
                fds.append(os.dup(number))
                undo.callback(os.close, fds[-1])
        if capture:
            capture.resume_global_capture()
        if len(fds) == 2 and os.isatty(fds[0]):
            undo.callback(_restore_modes, fds[0], termios.tcgetattr(fds[0]), lock)
        yield Terminal(fds[0], fds[1], lock) if len(fds) == 2 else None


def _restore_modes(fd: int, modes: Any, lock: Path) -> None:
    """A rank that is killed at its prompt leaves the echo off."""
    if lock.exists():
        with contextlib.suppress(termios.error):
            termios.tcsetattr(fd, termios.TCSANOW, modes)


def install(rank: int | None, lock: Path) -> None:
    """In a rank: have each prompt of pdb, and of the debuggers built on it, use the terminal that was lent."""
    if not (numbers := os.environ.pop(TERMINAL, "")):
        return
    fds = list(map(int, numbers.split(",")))
    for fd in fds:
        os.set_inheritable(fd, False)
    label = "" if rank is None else f"[rank {rank}] "
    at_a_prompt: list[pdb.Pdb] = []

    def interact(original: Callable[..., Any], debugger: pdb.Pdb, *args: Any) -> Any:
        if at_a_prompt:  # pdb's `debug` command
            return original(debugger, *args)
        if not debugger.prompt.startswith(label):
            debugger.prompt = label + debugger.prompt
        at_a_prompt.append(debugger)
        try:
            with _our_turn(lock, label), _redirected(fds):
                return original(debugger, *args)
        finally:
            at_a_prompt.clear()

    wrap(pdb.Pdb, "interaction", interact)


@contextlib.contextmanager
def _our_turn(lock: Path, name: str) -> Iterator[None]:
    """The file names the rank that last had the terminal."""
    with open(os.open(lock, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        while not _take(file, name):
            time.sleep(_FOR_A_STEP / 5)
        try:
            yield
        finally:
            file.seek(0)
            file.truncate()
            file.write(f"{time.monotonic()}\n{name}")


def _take(file: IO[str], name: str) -> bool:
    fcntl.flock(file, fcntl.LOCK_EX)
    file.seek(0)
    left_at, _, last = file.read().partition("\n")
    if not left_at or last == name or time.monotonic() - float(left_at) > _FOR_A_STEP:
        return True
    fcntl.flock(file, fcntl.LOCK_UN)
    return False


@contextlib.contextmanager
def _redirected(fds: list[int]) -> Iterator[None]:
    sys.stdout.flush()
    saved, stdin = [os.dup(0), os.dup(1)], sys.stdin
    for number, fd in enumerate(fds):
        os.dup2(fd, number)
    # One byte at a time, or commands from a pipe that are meant for the next rank would stay in our buffer.
    sys.stdin = io.TextIOWrapper(io.FileIO(0, closefd=False))
    sys.stdin._CHUNK_SIZE = 1  # type: ignore[attr-defined]
    try:
        yield
    finally:
        sys.stdout.flush()
        sys.stdin = stdin
        for number, fd in enumerate(saved):
            os.dup2(fd, number)
            os.close(fd)
