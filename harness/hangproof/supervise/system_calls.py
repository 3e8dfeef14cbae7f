"""What a thread is blocked in, as the kernel tells it. That needs ptrace rights, which an ancestor usually has."""

from __future__ import annotations

import os
from typing import Literal

# "lock" has no timeout, and only a thread of the same process can release it.
Blocked = Literal["sleep", "lock", "timed lock", "child", "other"]

_NAMES = {
    "x86_64": {35: "sleep", 230: "sleep", 23: "select", 270: "select", 202: "futex", 61: "wait", 247: "wait"},
    "aarch64": {101: "sleep", 115: "sleep", 72: "select", 98: "futex", 260: "wait", 95: "wait"},
}.get(os.uname().machine, {})
_FUTEX_PRIVATE = 128


def blocked_in(pid: int, thread_id: int) -> Blocked:
    """A thread that is running, or that cannot be looked at, counts as "other" too."""
    try:
        with open(f"/proc/{pid}/task/{thread_id}/syscall") as file:
            number, *arguments = (int(field, 0) for field in file.read().split())
    except (OSError, ValueError):
        return "other"
    name = _NAMES.get(number)
    if name == "sleep" or (name == "select" and arguments[0] == 0):  # as `time.sleep` before Python 3.11
        return "sleep"
    if name == "futex" and arguments[3]:
        return "timed lock"
    if name == "futex" and arguments[1] & _FUTEX_PRIVATE:
        return "lock"
    return "child" if name == "wait" else "other"
