"""Close two races in torch that now and then break a correct job as it ends.

In both, one of gloo's threads needs the GIL to drop the tensors of its last call. They were seen in
torch 2.13. Each may go once the launches in endurance/ pass without it on every supported torch.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import os
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import ProcessGroup, Reducer

from hangproof.ledger import records
from hangproof.rank.patching import wrap
from hangproof.rank.state import state

_SETTLE_SECONDS = 1.0
_GLOO_THREAD = b"(pt_gloo_runloop"
_HOLDING_THE_GIL = ctypes.PyDLL(None)  # libc


def install() -> None:
    wrap(Reducer, "__init__", _outlived_by_group)
    atexit.register(_let_gloo_settle)


def _outlived_by_group(original: Callable[..., Any], reducer: Any, *args: Any, **kwargs: Any) -> None:
    """Keep a group's Python object until DDP's reducer is gone.

    The reducer is freed with the GIL held. As the last owner of a group, it would deadlock joining its threads.
    The group's own Python object releases the GIL first, so that goes last. The group lives no longer.
    """
    __tracebackhide__ = True
    original(reducer, *args, **kwargs)
    groups = [value for value in (*args, *kwargs.values()) if isinstance(value, ProcessGroup)]
    weakref.finalize(reducer, _release, groups, list(_gloo_threads())).atexit = False


def _release(groups: list[Any], threads: list[str]) -> None:
    """Let go of the groups, and record it if the reducer would have deadlocked."""
    is_last_owner = bool(groups) and sys.getrefcount(groups[0]) == 2  # the list's, and this call's
    if is_last_owner and state.recorder and not all(map(_is_out_of_work, threads)):
        state.recorder.note(records.RESCUED)
    groups.clear()


def _is_out_of_work(thread: str) -> bool:
    """Whether it sleeps with no timeout. Python's own `read` would release the GIL, and so let it finish."""
    libc, line = _HOLDING_THE_GIL, ctypes.create_string_buffer(256)
    fd = libc.open(f"/proc/self/task/{thread}/syscall".encode(), os.O_RDONLY | os.O_CLOEXEC)
    if fd < 0:
        return True
    libc.read(fd, line, ctypes.c_size_t(len(line) - 1))
    libc.close(fd)
    return line.value.split()[4:5] == [b"0x0"] or not line.value  # a futex's fourth argument


def _let_gloo_settle() -> None:
    """Wait at exit until gloo's threads are idle.

    Python is about to end every thread that asks for the GIL, and one of gloo's would abort the process.
    Each look releases the GIL, which wakes a thread that waits for it. It takes two, as they may wake in turn.
    """
    deadline, quiet_looks = time.monotonic() + _SETTLE_SECONDS, 0
    while quiet_looks < 2 and time.monotonic() < deadline:
        if set(_gloo_threads().values()) - {b"S"}:
            quiet_looks = 0
            time.sleep(0.001)
        else:
            quiet_looks += 1


def _gloo_threads() -> dict[str, bytes]:
    """The kernel's letter for the state of each, by its id."""
    found = {}
    with contextlib.suppress(OSError):
        for thread in os.listdir("/proc/self/task"):
            with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as stat:
                name, _, rest = stat.read().rpartition(b") ")
                if name.endswith(_GLOO_THREAD):
                    found[thread] = rest[:1]
    return found
