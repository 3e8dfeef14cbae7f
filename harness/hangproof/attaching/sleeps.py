"""When a sleeping thread will wake by itself. That tells `sleep(20)` from a sleep without an end in sight."""

from __future__ import annotations

import os
import struct
import time

from hangproof.supervise import system_calls

_TIMER_ABSTIME = 1
_INT = 0xFFFFFFFF  # the bits of a C int, and so -1
_FUTEX_COMMAND, _FUTEX_WAIT_BITSET, _FUTEX_CLOCK_REALTIME = 127, 9, 256
_TIME = struct.Struct("qq")  # seconds, and their fraction


def seconds_left(pid: int, thread_id: int) -> float | None:
    """None if the thread is in no sleep and no timed lock. Of a sleep that was given as a length, its whole length."""
    (name, arguments), clock = system_calls.current(pid, thread_id), None
    try:
        if name == "epoll":  # as an event loop does, until its next timer
            milliseconds = arguments[3] & _INT
            return None if milliseconds == _INT else milliseconds / 1e3
        if name == "nanosleep":
            address = arguments[0]
        elif name == "clock_nanosleep":
            address, clock = arguments[2], arguments[0] if arguments[1] & _TIMER_ABSTIME else None
        elif name in ("select", "pselect") and not arguments[0]:
            address = arguments[4]
        elif name == "futex":
            address = arguments[3]
            if arguments[1] & _FUTEX_COMMAND == _FUTEX_WAIT_BITSET:
                clock = time.CLOCK_REALTIME if arguments[1] & _FUTEX_CLOCK_REALTIME else time.CLOCK_MONOTONIC
        else:
            return None
        with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
            seconds, fraction = _TIME.unpack(os.pread(memory.fileno(), _TIME.size, address))
        given = seconds + fraction / (1e6 if name == "select" else 1e9)
        return round(max(given - (0 if clock is None else time.clock_gettime(clock)), 0.0), 3)
    except (OSError, ValueError, OverflowError, struct.error):  # it has no time limit
        return None
