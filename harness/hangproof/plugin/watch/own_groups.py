"""Clean up after a hang in which pytest's own process was a rank."""

from __future__ import annotations

import contextlib
import gc
import sys

_FOR_POST_MORTEM = ("last_type", "last_value", "last_traceback", "last_exc")


def leave() -> None:
    with contextlib.suppress(Exception):  # the test may have seen to that
        sys.modules["torch.distributed"].destroy_process_group()


def free() -> None:
    """Free the groups that the hung test's frames still hold.

    Until then their store keeps its port and its keys, which breaks the next rendezvous there. And a forked rank that
    collects a group deadlocks in gloo's destructor, as it has none of the group's threads.
    """
    for name in _FOR_POST_MORTEM:  # pytest drops these only after the next test's setup
        vars(sys).pop(name, None)
    gc.collect()
