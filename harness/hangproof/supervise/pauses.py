"""A job that somebody has paused on purpose is not hung."""

from __future__ import annotations

import os
from collections.abc import Collection

from hangproof.launch import processes
from hangproof.model.history import History
from hangproof.supervise import inspection

# Where a program waits for its user: in pdb and all that are built on bdb, and in debugpy or PyCharm.
_PROMPTS = {("pdb.py", "interaction"), ("bdb.py", "trace_dispatch"), ("pydevd.py", "do_wait_suspend")}


def is_paused(history: History, pids: Collection[int], ask_stacks: bool) -> bool:
    """One rank that is stopped is a hang; all of them are a suspended job. gdb may hold any one."""
    states = [process.state for process in filter(None, map(processes.inspect, pids))]
    undisturbed = not any(log.gone or log.firings for log in history.ranks.values())
    if "t" in states or (undisturbed and set(states) == {"T"}):
        return True
    taken = inspection.take_stacks({pid: pid for pid in pids}, children=False) if ask_stacks else {}
    frames = (frame for threads in taken.values() for stack, _ in threads for frame in stack)
    return any((os.path.basename(frame.file), frame.function) in _PROMPTS for frame in frames)
