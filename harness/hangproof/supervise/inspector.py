"""Look at running processes from outside. Tests of the supervisor put a stand-in in its place."""

from __future__ import annotations

import os
from collections.abc import Collection

import psutil

from hangproof.launch import processes
from hangproof.model.history import ThreadStack
from hangproof.supervise import stacks

# An idle rank still uses a little CPU, in gloo's and NCCL's own threads.
_BUSY_SHARE = 0.05
_BUSY_SECONDS = 0.025  # the kernel counts in ticks of 0.01
# Where a program waits for its user: in pdb and all that are built on bdb, and in debugpy or PyCharm.
_PROMPTS = {("pdb.py", "interaction"), ("bdb.py", "trace_dispatch"), ("pydevd.py", "do_wait_suspend")}


class Inspector:
    def __init__(self) -> None:
        self._usage: dict[int, tuple[float, int]] = {}
        self._measured_at = 0.0

    def life_of(self, pid: int) -> processes.Life | None:
        return processes.life_of(pid)

    def has_descendants(self, pid: int) -> bool:
        return bool(processes.descendants(pid))

    def stacks(self, pids: Collection[int], children: bool, root: int = 0) -> dict[int, list[ThreadStack]]:
        return stacks.take(pids, children, root)

    def busy(self, pids: Collection[int], now: float) -> set[int]:
        """Those that have used CPU or done I/O since the last call, with their children."""
        before, least = self._usage, max(_BUSY_SHARE * (now - self._measured_at), _BUSY_SECONDS)
        self._usage = {pid: processes.usage_of(family) for pid, family in processes.families(pids).items()}
        self._measured_at = now
        busy = set()
        for pid, (seconds, moved) in self._usage.items():
            seconds_before, moved_before = before.get(pid, (0.0, 0))
            if seconds - seconds_before > least or moved > moved_before:
                busy.add(pid)
        return busy

    def is_suspended(self, pids: Collection[int], may_all_be_stopped: bool) -> bool:
        """One rank that is stopped is a hang; all of them are a suspended job. gdb may hold any one."""
        states = set(map(processes.state_of, pids)) - {psutil.STATUS_DEAD}
        return psutil.STATUS_TRACING_STOP in states or (
            may_all_be_stopped and states == {psutil.STATUS_STOPPED}
        )

    def is_at_a_prompt(self, pids: Collection[int]) -> bool:
        """Whether one of them waits for its user in a Python debugger."""
        threads = (thread for own in self.stacks(pids, children=False).values() for thread in own)
        return any((os.path.basename(f.file), f.function) in _PROMPTS for stack, _ in threads for f in stack)
