"""Close a race in torch that now and then deadlocks a correct job as it frees its DDP model.

DDP's reducer is freed with the GIL held. If it is the last owner of a gloo group, it joins gloo's
threads, and one of them may need the GIL to drop its last call. The group's own Python object
releases the GIL first, so that object is made to outlive the reducer. The group lives no longer.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch._C._distributed_c10d import ProcessGroup, Reducer

from hangproof.rank.patching import wrap


def install() -> None:
    wrap(Reducer, "__init__", _outlived_by_group)


def _outlived_by_group(original: Callable[..., Any], reducer: Any, *args: Any, **kwargs: Any) -> None:
    __tracebackhide__ = True
    original(reducer, *args, **kwargs)
    groups = [value for value in (*args, *kwargs.values()) if isinstance(value, ProcessGroup)]
    weakref.finalize(reducer, groups.clear).atexit = False
