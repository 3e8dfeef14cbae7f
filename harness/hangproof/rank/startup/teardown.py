"""Close two races in torch that now and then break a correct job as it ends.

In both, one of gloo's threads needs the GIL to drop the tensors of its last call. They were seen in
torch 2.13. Each may go once the launches in endurance/ pass without it on every supported torch.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import ProcessGroup, Reducer

from hangproof.rank.patching import wrap

_SETTLE_SECONDS = 1.0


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
    weakref.finalize(reducer, groups.clear).atexit = False


def _let_gloo_settle() -> None:
    """Wait at exit until gloo's threads are idle.

    Python is about to end every thread that asks for the GIL, and one of gloo's would abort the process.
    Each look releases the GIL, which wakes a thread that waits for it. It takes two, as they may wake in turn.
    """
    deadline, quiet_looks = time.monotonic() + _SETTLE_SECONDS, 0
    with contextlib.suppress(OSError):
        while quiet_looks < 2 and time.monotonic() < deadline:
            if any(map(_is_gloo_at_work, os.listdir("/proc/self/task"))):
                quiet_looks = 0
                time.sleep(0.001)
            else:
                quiet_looks += 1


def _is_gloo_at_work(thread: str) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/stat", "rb") as stat:
        name, _, rest = stat.read().rpartition(b") ")
        return name.endswith(b"(pt_gloo_runloop") and not rest.startswith(b"S")
    return False
