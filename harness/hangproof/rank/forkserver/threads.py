"""Find the threads that a forked child would miss."""

from __future__ import annotations

import contextlib
import ctypes
import os
import time

# Ours starts again in a rank. jemalloc, which pyarrow has, does the work of its thread itself after a fork.
_NOT_MISSED = ("hangproof", "jemalloc_bg_thd")
_TO_LEAVE_PROC = 0.02  # seconds. A thread is still listed for a moment after it has been joined


def running() -> set[str]:
    """The ids of this process's threads, native ones too."""
    return set(os.listdir("/proc/self/task"))


def started_since(before: set[str]) -> bool:
    """Whether there is a new one, which a fork would lose."""
    if not _needed(running() - before):
        return False
    # OpenBLAS stops its threads for a fork, and starts them again on demand. libc's fork runs no Python hooks.
    if (pid := ctypes.PyDLL(None).fork()) == 0:
        os._exit(0)
    if pid > 0:
        with contextlib.suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(pid, 0)
    time.sleep(_TO_LEAVE_PROC)
    return _needed(running() - before)


def _needed(threads: set[str]) -> bool:
    for thread in threads:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm", errors="replace") as name:
            if not name.read().startswith(_NOT_MISSED):
                return True
    return False
