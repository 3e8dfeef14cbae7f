"""Look at running processes from outside. Tests of the supervisor put a stand-in in its place."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping

import psutil

from hangproof.launch import processes
from hangproof.model.frames import Frame, Stack
from hangproof.model.history import ThreadCheck, ThreadStack
from hangproof.model.source import Block
from hangproof.rank.threads.responder import CALLERS, UNNUMBERED
from hangproof.supervise import responders, stacks
from hangproof.supervise.activity import ActivityMeter, Work
from hangproof.supervise.responders import Answer
from hangproof.supervise.stacks import Sample
from hangproof.supervise.system_calls import blocked_in

_ANSWER_SECONDS = 0.5
# Where a program waits for its user: in pdb and all that are built on bdb, and in debugpy or PyCharm.
_PROMPTS = {("pdb.py", "interaction"), ("bdb.py", "trace_dispatch"), ("pydevd.py", "do_wait_suspend")}


class Inspector:
    def __init__(self, blocks: Callable[[Frame], tuple[Block, ...]]) -> None:
        """`blocks` gives the control flow around a line."""
        self._meter = ActivityMeter(blocks)

    def life_of(self, pid: int) -> processes.Life | None:
        return processes.life_of(pid)

    def has_descendants(self, pid: int) -> bool:
        return bool(processes.descendants(pid))

    def stacks(
        self, pids: Collection[int], children: bool, root: int = 0, is_last: bool = False
    ) -> dict[int, list[ThreadStack]]:
        """`is_last` says that the processes are about to be killed, which allows a way that could harm them."""
        taken = stacks.take(pids, children, root, may_signal=is_last)
        return {head: self._name_threads(head, samples) for head, samples in taken.items()}

    def work(self, waiting: Mapping[int, Collection[int]], now: float) -> dict[int, Work]:
        """What each process has done since the last call. It comes with its threads that are in a recorded wait."""
        return self._meter.measure(waiting, now)

    def check_threads(self, pids: Collection[int]) -> dict[int, ThreadCheck]:
        """Which threads of these processes could yet make a call."""
        before = {pid: _on_a_lock(pid) for pid in pids}
        answers = responders.ask(pids, CALLERS, _ANSWER_SECONDS)
        # Twice, as one thread may wake another and then go to sleep itself.
        return {pid: _check(answer, before[pid] & _on_a_lock(pid)) for pid, answer in answers.items()}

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

    def _name_threads(self, head: int, samples: list[Sample]) -> list[ThreadStack]:
        named: list[ThreadStack] = []
        for pid, thread_id, stack in samples:
            kind = "child" if pid != head else "thread" if named else "main"
            # A DataLoader's worker is awaited, whatever it does.
            may_poll = kind == "thread" or (kind == "child" and all(f.library != "torch" for f in stack))
            if may_poll and thread_id and self._meter.is_poller(pid, thread_id, stack):
                kind = f"polling {kind}"
            if stack or kind == "main":
                named.append(ThreadStack(stack, kind))
        return named


def _on_a_lock(pid: int) -> set[int]:
    """The threads that wait with no timeout, for something that only another thread of the process can do."""
    return {thread_id for thread_id in processes.threads_of(pid) if blocked_in(pid, thread_id) == "lock"}


def _check(answer: Answer, on_a_lock: set[int]) -> ThreadCheck:
    """A thread that waits for another is harmless, unless one that is awake might wake it."""
    asleep = [t for t in answer.threads if t.id in on_a_lock and _ends_in_standard_library(t.stack)]
    awake = [thread for thread in answer.threads if thread not in asleep]
    active = {thread.number for thread in awake if thread.may_call}
    if any(thread.may_call for thread in asleep):
        active |= {thread.number for thread in awake if thread.stack}
    if answer.has_native_callers:
        active.add(UNNUMBERED)
    return ThreadCheck(answer.records, tuple(sorted(active)))


def _ends_in_standard_library(stack: Stack) -> bool:
    """As in a queue, an event or a join. A lock in C++ may be released by a thread that Python does not show."""
    return bool(stack) and stack[-1].library == "python"
