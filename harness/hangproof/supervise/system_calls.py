"""What a thread is blocked in, as the kernel tells it. That needs ptrace rights, which an ancestor usually has."""

from __future__ import annotations

import os
from typing import Literal

# "lock" has no timeout, and only a thread of the same process can release it.
Blocked = Literal["sleep", "lock", "timed lock", "child", "other"]

_NAMES = {
    "x86_64": {
        35: "nanosleep", 230: "clock_nanosleep", 23: "select", 270: "pselect", 202: "futex",
        232: "epoll", 281: "epoll", 61: "wait", 247: "wait",
    },
    "aarch64": {
        101: "nanosleep", 115: "clock_nanosleep", 72: "pselect", 98: "futex", 22: "epoll", 260: "wait", 95: "wait",
    },
}.get(os.uname().machine, {})  # fmt: skip
_FUTEX_PRIVATE = 128


def current(pid: int, thread_id: int) -> tuple[str, list[int]]:
    """Its system call, with the arguments. The name is empty if it is running, or cannot be looked at."""
    try:
        with open(f"/proc/{pid}/task/{thread_id}/syscall") as file:
            number, *arguments = (int(field, 0) for field in file.read().split())
    except (OSError, ValueError):
        return "", []
    return _NAMES.get(number, ""), arguments


def blocked_in(pid: int, thread_id: int) -> Blocked:
    """A thread that is running, or that cannot be looked at, counts as "other" too."""
    name, arguments = current(pid, thread_id)
    # Before Python 3.11, `time.sleep` is a select with no descriptors.
    if name.endswith("nanosleep") or (name.endswith("select") and arguments[0] == 0):
        return "sleep"
    if name == "futex" and arguments[3]:
        return "timed lock"
    if name == "futex" and arguments[1] & _FUTEX_PRIVATE:
        return "lock"
    return "child" if name == "wait" else "other"
