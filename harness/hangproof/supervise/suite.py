"""When the ranks of an unmodified test suite count as hung.

A suite does much that a training job does not. It lets calls time out, pairs the wrong ones on purpose, and keeps
ranks idle for later tests. So a finding ends the ranks only if nothing else will, and if they hold a test up.
"""

from __future__ import annotations

import math
import signal
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from hangproof.judge.proofs import device_waits, matching, stream_replay, wait_graph
from hangproof.launch.launcher import Launcher
from hangproof.model.ending import Ending
from hangproof.model.frames import Stack
from hangproof.model.history import History, ThreadStack, Wait
from hangproof.model.job import Job
from hangproof.model.notes import LeftRunning, Note
from hangproof.model.suite import Awaits, Step
from hangproof.model.tasks import is_between_tasks, waits_on_a_queue
from hangproof.runs.identity import RankIdentity
from hangproof.supervise.monitor import Monitor
from hangproof.supervise.supervisor import Report, Supervisor
from hangproof.supervise.timers import Since

_BETWEEN_QUESTIONS = 1.0  # seconds. Each is a signal to pytest
_WAITING_FOR_WORK = (
    "multiprocessing/connection.py",
    "multiprocessing/synchronize.py",
    "selectors.py",
    "socket.py",
)


class Suite(Protocol):
    """pytest, as one job's supervisor sees it."""

    @property
    def pid(self) -> int: ...

    def step(self) -> Step: ...

    def has_joined_in(self, step: Step) -> bool:
        """Whether a process has become a rank of the job in this step."""

    def other_ranks(self) -> list[int]:
        """The pids of those that belong to pytest's other jobs."""

    def awaits(self) -> Awaits:
        """Ask what pytest is waiting for."""

    def is_interrupted(self) -> bool:
        """Whether the user has pressed Ctrl-C."""

    def has_failed(self) -> bool:
        """Whether the test has just failed by itself, as at a time limit of its own."""

    def is_waiting_for_a_look(self) -> bool:
        """Whether a phase of a test has ended, and pytest wants to know how the job stands."""

    def looked(self, active_in: Step, is_asked: bool) -> None:
        """All that the ranks have done is known, and the last of it was in this step."""


class SuiteSupervisor(Supervisor):
    def __init__(
        self,
        suite: Suite,
        job: Job,
        launcher: Launcher,
        monitor: Monitor,
        signals: Sequence[int],
        clock: Callable[[], float],
    ) -> None:
        super().__init__(job, launcher, monitor, signals, clock)
        self._suite = suite
        monitor.other_ranks = suite.other_ranks
        self._active_in = suite.step()
        self._progress: Hashable = None
        self._since_change = Since()
        self._asked_at = -math.inf
        self._is_asked = False  # for a look, before the latest refresh
        self._mismatches: set[Hashable] = set()  # that have been reported
        self._hang: Ending | None = None

    def ask_to_stop(self, ending: Ending) -> None:
        if ending.reason != "exited":
            self._launcher.wind_down([rank.pid for rank in self._monitor.living()])

    def _find(self, now: float) -> Ending | None:
        suite, found = self._suite, super()._find(now)
        step, is_asked = suite.step(), self._is_asked
        still = self._note_progress(step, now)
        if found and found.reason == "exited":
            suite.looked(self._active_in, is_asked=False)
            return found
        self._hang = self._interruption(step)
        if not (self._hang or step.may_hang):
            self._hang = (
                found if self._is_proven_stuck(found, step, still) else self._stalled(step, still, now)
            )
        if self._hang:
            if not self._monitor.history.absent:  # pytest's other processes have nothing to do with it
                self._launcher.root_pid = 0
            suite.looked(step, is_asked=False)
            return self._hang
        if is_asked and self._has_a_new_mismatch():
            suite.looked(self._active_in, is_asked=False)
            return Ending("proof")
        suite.looked(self._active_in, is_asked)
        self._is_asked = not is_asked and suite.is_waiting_for_a_look()
        return None

    def _note_progress(self, step: Step, now: float) -> float:
        """Return for how long the ranks have stood still during this test. A wait that times out is a change too."""
        logs = [log for attempt in self._monitor.attempts for log in attempt.history.ranks.values()]
        progress = tuple((log.advances, log.absent) for log in logs)
        if progress != self._progress:
            self._progress, self._active_in = progress, step
        return self._since_change((step.test, progress, *((log.gone, 0 in log.waits) for log in logs)), now)

    def _is_proven_stuck(self, found: Ending | None, step: Step, still: float) -> bool:
        if found is None or found.reason != "proof" or self._active_in.test != step.test:
            return False
        running = (attempt.history for attempt in self._monitor.attempts if attempt.history.is_running)
        return still >= self._grace_now() and any(_is_stuck(each, self._stall.limit) for each in running)

    def _stalled(self, step: Step, still: float, now: float) -> Ending | None:
        history, limit, idle = self._monitor.history, self._stall.limit, min(self._stall.idle, still)
        is_active = self._active_in.test == step.test
        is_given_up = self._is_asked and is_active and self._suite.has_failed() and still >= self._grace
        is_out_of_time = is_given_up or (0 < step.deadline <= now and idle > 0)
        is_due = now >= self._asked_at + (_BETWEEN_QUESTIONS if is_active else limit)
        if not (is_given_up or (is_due and (is_out_of_time or idle >= self._grace))):
            return None
        if not any(rank.world_size for rank in self._monitor.index.identities.values()):
            return None  # `mp.spawn` starts workers that are no ranks too
        waits = list(stream_replay.as_devices_see_it(history).open_waits())
        # A wait that will time out is left to do so, as the test may expect the error.
        short = max((wait.timeout for wait in waits if not _is_long(wait, limit)), default=0.0)
        is_over = is_out_of_time or (
            idle >= limit + short and not device_waits.ranks_behind_a_kernel(history)
        )
        if not (waits or idle) or not (is_over or (is_active and waits and not short)):
            return None
        self._asked_at = now
        stacks = self._stacks_outside_calls({wait.call.rank for wait in waits if wait.call.thread == 0})
        is_hung = self._holds_up_the_test(step, stacks, bool(waits)) if is_over else self._is_a_cycle(stacks)
        return Ending("stall" if idle else "waiting", min(limit, round(idle or still))) if is_hung else None

    def _is_a_cycle(self, stacks: list[Stack]) -> bool:
        """The ranks that are missed wait for a task from pytest, and pytest waits for the ranks."""
        if not stacks or not all(map(waits_on_a_queue, stacks)):
            return False
        if not all(map(is_between_tasks, stacks)) and any(map(self._has_helpers, self._monitor.living())):
            return False
        return self._suite.awaits() == "only the ranks"

    def _has_helpers(self, rank: RankIdentity) -> bool:
        """A process or a thread of its own, which may be the one that feeds a queue."""
        inspector = self._monitor.inspector
        threads = inspector.stacks([rank.pid], children=False)[rank.pid][1:]
        return inspector.has_descendants(rank.pid) or any(map(_may_act, threads))

    def _holds_up_the_test(self, step: Step, stacks: list[Stack], has_waits: bool) -> bool:
        """For ranks that have stood still for the whole limit. `stacks` are of those that are in no call."""
        is_active = self._active_in.test == step.test
        is_idle = all(stack and stack[-1].is_in_standard_library(*_WAITING_FOR_WORK) for stack in stacks)
        if has_waits and is_active and not (stacks and is_idle):
            return True
        if not is_idle and self._suite.has_joined_in(step):
            return True
        if is_idle and not has_waits and not is_active:
            return False
        awaits = self._suite.awaits()
        if awaits == "something":  # so they are to blame only if nothing else works
            is_all_still = self._clock() - self._monitor.worked_elsewhere_at >= self._stall.limit / 2
            return is_all_still and (is_active or has_waits)
        return awaits != "nothing"

    def _stacks_outside_calls(self, waiting: set[int]) -> list[Stack]:
        """The main threads of the other living ranks. pytest is left out, as it is asked."""
        monitor = self._monitor
        living = (rank for rank in monitor.living(monitor.current) if rank.pid != self._suite.pid)
        ranks = [rank for rank in living if rank.rank not in waiting]
        taken = monitor.inspector.stacks([rank.pid for rank in ranks], children=False)
        return [threads[0].stack if threads else () for threads in taken.values()]

    def _interruption(self, step: Step) -> Ending | None:
        """Ctrl-C does not end a rank that is inside a collective, and pytest would wait for it."""
        if self._suite.is_interrupted() and self._active_in.test == step.test and self._monitor.living():
            return Ending("signal", signal=signal.SIGINT)
        return None

    def _has_a_new_mismatch(self) -> bool:
        found = {
            (id(attempt), mismatch.one.group)
            for attempt in self._monitor.attempts
            if attempt.history.is_running and attempt.history.is_complete
            for mismatch in matching.mismatches(attempt.history)
        }
        is_new = not found <= self._mismatches
        self._mismatches |= found
        return is_new

    def _ends_the_job(self, found: Ending, age: float) -> bool:
        return found.reason == "exited" or self._hang is not None

    def _report(self, report: Report, found: Ending, age: float, note: Note) -> None:
        super()._report(report, found, age, LeftRunning())

    def _is_news(self, found: Ending) -> bool:
        return True

    def _is_left_to_restart(self) -> bool:
        return False

    def _has_waited_long(self, age: float) -> bool:
        return False

    def _is_command_over(self, now: float) -> bool:
        others = (rank for rank in self._monitor.living() if rank.pid != self._suite.pid)
        return self._launcher.status is not None and not any(others)


def _may_act(thread: ThreadStack) -> bool:
    """A queue's own feeder only sends what it has been given."""
    return not any(frame.is_in_standard_library("multiprocessing/queues.py") for frame in thread.stack)


def _is_long(wait: Wait, limit: float) -> bool:
    return wait.is_blocking and wait.timeout >= limit


def _is_stuck(history: History, limit: float) -> bool:
    """Whether a proof keeps a rank waiting, and no timeout is about to end that. A mismatch alone may not."""
    waits = list(stream_replay.as_devices_see_it(history).open_waits())
    if not all(_is_long(wait, limit) for wait in waits):
        return False
    calls = (wait.call for wait in waits if wait.call.is_collective)
    return bool(
        wait_graph.endless_waits(history)
        or matching.mismatch_in_entered_calls(history)
        or any(matching.mismatch_at(history, call.group, call.seq) for call in calls)
    )
