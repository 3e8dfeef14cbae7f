"""Tell work from a heartbeat, in a process whose ledger shows nothing new.

Work is what the main thread does, and what it may be waiting for: other threads and child processes. A thread
that sleeps in a `while` loop is a *poller*: a heartbeat, a monitor, or a wait for a file or a key. Its small
writes and its calls are no work. When in doubt it is work, as a job that is taken to stand still may be ended.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from hangproof.launch import processes
from hangproof.launch.processes import Usage
from hangproof.model.frames import Frame, Stack, user_frames
from hangproof.model.source import Block
from hangproof.rank.threads.responder import STACKS
from hangproof.supervise import responders
from hangproof.supervise.responders import Thread
from hangproof.supervise.system_calls import blocked_in

# Shares of a core. An idle rank still uses a little, in gloo's and NCCL's own threads.
_BUSY_SHARE = 0.05
_BUSY_SHARE_OF_POLLERS = 0.3
_BUSY_SECONDS = 0.025  # the kernel counts in ticks of 0.01
_DATA_PER_WRITE = 1024  # a line of a log is shorter
_DATA_PER_SECOND = 64 << 10
_ANSWER_SECONDS = 0.2


class Work(NamedTuple):
    """What a process and its descendants have done since the last look."""

    by_main_thread: bool = False
    by_helpers: bool = False  # other threads, and descendants
    is_heavy: bool = False  # some of them, pollers too, have computed or moved data
    has_io: bool = False  # some of them have read or written anything
    pollers: frozenset[int] = frozenset()  # by their numbers in the ledger
    moves_data: bool = False  # more than a log's lines


class _Reading(NamedTuple):
    own: Usage  # with the threads and the children that have ended
    threads: dict[int, Usage]
    descendants: dict[int, Usage]


class ActivityMeter:
    def __init__(self, blocks: Callable[[Frame], tuple[Block, ...]]) -> None:
        """`blocks` gives the control flow around a line."""
        self._blocks = blocks
        self._readings: dict[int, _Reading] = {}
        self._read_at = 0.0
        # By thread: the last loop that it was seen to sleep in.
        self._polling_loops: dict[int, Frame | None] = {}

    def measure(self, waiting: Mapping[int, Collection[int]], now: float) -> dict[int, Work]:
        """`waiting` has each process to look at, with the numbers of its threads that are in a recorded wait."""
        before, seconds = self._readings, now - self._read_at
        self._readings = {pid: _read(pid, family) for pid, family in processes.families(waiting).items()}
        self._read_at = now
        answers = responders.ask(waiting, STACKS, _ANSWER_SECONDS)
        living = {thread_id for reading in self._readings.values() for thread_id in reading.threads}
        self._polling_loops = {key: loop for key, loop in self._polling_loops.items() if key in living}
        found = {}
        for pid, reading in self._readings.items():
            used = _Interval(before.get(pid, _Reading(Usage(), {}, {})), reading, seconds)
            used.leave_out(answers[pid].responder_id if pid in answers else 0)
            if pid in answers:
                found[pid] = self._work_of(pid, answers[pid].threads, waiting[pid], used)
            else:
                is_heavy = used.is_heavy(used.total)
                found[pid] = Work(is_heavy or used.total.has_io, False, is_heavy, used.total.has_io)
        return found

    def is_poller(self, pid: int, thread_id: int, stack: Stack, is_in_a_call: bool = False) -> bool:
        loop = self._loop_around(stack)
        if loop is None and user_frames(stack):
            return False
        if is_in_a_call or _sleeps(pid, thread_id, stack):
            self._polling_loops[thread_id] = loop
        return thread_id in self._polling_loops and self._polling_loops[thread_id] == loop

    def _loop_around(self, stack: Stack) -> Frame | None:
        """The header of the user's innermost loop, if that has no end in sight. A `for` loop gets further each time."""
        for frame in reversed(user_frames(stack)):
            if loops := [block for block in self._blocks(frame) if block.kind == "loop"]:
                return frame._replace(line=loops[-1].header) if loops[-1].is_open_ended else None
        return None

    def _work_of(self, pid: int, threads: list[Thread], waiting: Collection[int], used: _Interval) -> Work:
        threads = [thread for thread in threads if thread.id in used.threads]
        pollers = [t for t in threads if self.is_poller(pid, t.id, t.stack, t.number in waiting)]
        main = next((thread for thread in threads if thread.id == pid), None)
        own = used.threads.get(pid, Usage())
        by_main_thread = used.is_heavy(own) or (own.has_io and main not in pollers)

        helpers = [thread for thread in threads if thread is not main]
        is_main_asleep = not own.wakeups and blocked_in(pid, pid) == "sleep"
        if is_main_asleep:  # and so it waits for none of them
            helpers = [thread for thread in helpers if thread.number > 0]
        polling = Usage.sum(used.threads[thread.id] for thread in helpers if thread in pollers)
        by_helpers = used.is_heavy(polling, _BUSY_SHARE_OF_POLLERS) or any(
            _is_at_work(pid, thread, used) for thread in helpers if thread not in pollers
        )
        if not by_helpers and not is_main_asleep:
            by_helpers = _are_others_at_work(pid, threads, pollers, used)
        numbers = frozenset(thread.number for thread in pollers)
        total = used.total
        return Work(
            by_main_thread, by_helpers, used.is_heavy(total), total.has_io, numbers, used.is_data(total)
        )


class _Interval:
    """What was used between two readings."""

    def __init__(self, before: _Reading, after: _Reading, seconds: float) -> None:
        self._seconds = seconds
        self.total = _total(after).since(_total(before))
        self.own = after.own.since(before.own)
        self.threads = {
            key: now.since(before.threads.get(key, Usage())) for key, now in after.threads.items()
        }
        self.lasting_descendants = {
            pid: now.since(before.descendants[pid])
            for pid, now in after.descendants.items()
            if pid in before.descendants
        }

    def leave_out(self, thread_id: int) -> None:
        """Answering us is no work."""
        usage = self.threads.pop(thread_id, Usage())
        self.total, self.own = self.total.since(usage), self.own.since(usage)

    def is_heavy(self, usage: Usage, share: float = _BUSY_SHARE) -> bool:
        """Whether that is real computing, or data."""
        return self.is_busy(usage.cpu + usage.children_cpu, share) or self.is_data(usage)

    def is_data(self, usage: Usage) -> bool:
        return (
            usage.written >= _DATA_PER_WRITE * max(usage.writes, 1)
            or usage.read + usage.written > _DATA_PER_SECOND * self._seconds
        )

    def is_busy(self, cpu: float, share: float = _BUSY_SHARE) -> bool:
        return cpu > max(share * self._seconds, _BUSY_SECONDS)


def _is_at_work(pid: int, thread: Thread, used: _Interval) -> bool:
    """For a thread that is no poller. One that waits for its next task, as a log's writer does, has to do more."""
    usage = used.threads[thread.id]
    has_a_task = bool(user_frames(thread.stack)) and "lock" not in blocked_in(pid, thread.id)
    return used.is_heavy(usage) or (usage.has_io and has_a_task)


def _are_others_at_work(pid: int, threads: list[Thread], pollers: list[Thread], used: _Interval) -> bool:
    """Native threads, descendants, and whatever came and went between the two readings."""
    of_python = Usage.sum(used.threads[thread.id] for thread in threads)
    if used.is_busy(used.own.cpu - of_python.cpu):
        return True
    awaits_a_child = any(_awaits_a_child(pid, thread) for thread in threads if thread not in pollers)
    for child, usage in used.lasting_descendants.items():
        is_awaited = awaits_a_child or blocked_in(child, child) in ("other", "child")
        if used.is_heavy(usage) or (usage.has_io and is_awaited):
            return True
    rest = used.total.since(Usage.sum([of_python, *used.lasting_descendants.values()]))
    if awaits_a_child:
        return used.is_heavy(rest) or rest.has_io
    if any(used.threads[thread.id].wakeups for thread in pollers):
        return used.is_busy(rest.cpu + rest.children_cpu, _BUSY_SHARE_OF_POLLERS)  # it may run `nvidia-smi`
    return used.is_heavy(rest)


def _awaits_a_child(pid: int, thread: Thread) -> bool:
    return blocked_in(pid, thread.id) == "child" or "subprocess.py" in _innermost_modules(thread.stack)


def _sleeps(pid: int, thread_id: int, stack: Stack) -> bool:
    """In `time.sleep`, or in `Event.wait` with a timeout. A thread that waits for the GIL has a timed lock too."""
    blocked = blocked_in(pid, thread_id)
    return blocked == "sleep" or (blocked == "timed lock" and _innermost_modules(stack) == {"threading.py"})


def _innermost_modules(stack: Stack) -> set[str]:
    """The standard library's files in which the stack ends."""
    files = set()
    for frame in reversed(stack):
        if frame.library != "python":
            break
        files.add(os.path.basename(frame.file))
    return files


def _read(pid: int, family: list[int]) -> _Reading:
    descendants = {other: processes.usage_of(other) for other in family if other != pid}
    return _Reading(processes.usage_of(pid), processes.usage_by_thread(pid), descendants)


def _total(reading: _Reading) -> Usage:
    return Usage.sum([reading.own, *reading.descendants.values()])
