"""The one loop: follow a job until there is something to say, and decide whether that ends it.

A job that we launch is a watched job with one attempt, for which we also play the launcher's part.
"""

from __future__ import annotations

import functools
import math
import signal
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple, get_args

from hangproof.judge import failures
from hangproof.judge.diagnose import is_provable
from hangproof.judge.proofs import device_waits, wait_graph
from hangproof.launch.launcher import Launcher
from hangproof.model.ending import Ending, Reason
from hangproof.model.job import DEFAULT_STALL, Job
from hangproof.model.notes import LeftRunning, LeftToRestart, Note
from hangproof.runs.attempt import Attempt
from hangproof.supervise.monitor import Monitor
from hangproof.supervise.timers import (
    ProofTimer,
    Since,
    SpinTimer,
    StallTimer,
    Stopwatch,
    WaitTimer,
    poll_seconds,
)

# How long to wait, in seconds. After one of our ranks has crashed:
_FOR_OTHER_FAILURES = 1.0  # ranks that are about to fail in the same way
_FOR_THE_FIRST_FAILURE = 5.0  # the rank that failed first, to exit
# Under a command:
_FOR_PEERS = 3.0  # other nodes, to show their stacks or to be found
_FOR_STRAGGLERS = 1.0  # a script may exit before the ranks that it put in the background have started
_FOR_RANKS_TO_JOIN = 30.0
_FOR_THE_LAUNCHER = 10.0  # to act on a failed rank. Lightning's looks every 5 s
# After a signal:
_FOR_HANDLERS = 5.0  # such as one that saves a checkpoint
_FOR_IDLE_HANDLERS = 30.0  # of a command, without progress: as long as torchrun gives its workers
_FOR_BLOCKED_RANKS = 0.5

_REASONS = get_args(Reason)  # the least telling first
Report = Callable[[Ending, Note], None]  # the note says what becomes of the job


class _Reported(NamedTuple):
    ending: Ending
    attempt: Attempt | None
    age: float  # of the job, at the time
    moved_at: float  # when it had last got anywhere


class Supervisor:
    def __init__(
        self,
        job: Job,
        launcher: Launcher,
        monitor: Monitor,
        signals: Sequence[int],
        clock: Callable[[], float],
    ) -> None:
        """`signals` grows by each signal that asks us to stop."""
        self._job, self._launcher, self._monitor = job, launcher, monitor
        self._signals, self._clock = signals, clock
        self._proofs: weakref.WeakKeyDictionary[Attempt, ProofTimer] = weakref.WeakKeyDictionary()
        limit = job.limits.stall or DEFAULT_STALL
        self._stall = StallTimer(limit, monitor.work, monitor.sample_stacks, monitor.is_paused)
        self._spin = SpinTimer(limit, functools.partial(monitor.sample_stacks, only_main=True))
        self._waits, self._grace = WaitTimer(limit), min(job.grace, limit)
        self._reported: _Reported | None = None
        self._since_crash, self._since_ignored, self._since_exit = Since(), Since(), Since()

    def run(self, report: Report) -> Ending:
        """Follow the job to its ending, and freeze its picture. `report` gets those that leave it running."""
        ending = self._follow(report)
        self._monitor.take_stacks(children=ending.reason != "proof", ending=ending)
        # The other nodes must save their pictures before we kill the ranks that theirs are connected to.
        seconds = 0 if ending.reason == "exited" else _FOR_PEERS
        may_be_dead = not ending.signal and (ending.reason in ("stall", "timeout") or bool(ending.status))
        self._monitor.wait_for_peers(seconds, to_end=not ending.signal, may_be_dead=may_be_dead)
        return ending

    def ask_to_stop(self, ending: Ending) -> None:
        """Pass a signal on, or as torchrun would, terminate the peers of a failed rank. Give handlers their turn."""
        job, launcher, monitor = self._job, self._launcher, self._monitor
        if not ending.signal and (job.is_watched or ending.reason != "exited"):
            if ending.reason != "exited":
                launcher.wind_down([rank.pid for rank in monitor.living()])
            return
        monitor.follow_again()
        launcher.send(ending.signal or signal.SIGTERM, to_group=True)
        # A scheduler's SIGTERM means that the command may go on for as long as it is getting somewhere.
        is_patient = job.is_watched and ending.signal != signal.SIGINT
        idle = StallTimer(_FOR_IDLE_HANDLERS, monitor.work, sample_stacks=lambda _: None)
        asked_at, since_blocked, signals = self._clock(), Since(), len(self._signals)
        while len(self._signals) == signals and (
            monitor.living() or (job.is_watched and launcher.status is None)
        ):
            launcher.wait(poll_seconds(0, 0))
            monitor.refresh()
            now, histories = self._clock(), [attempt.history for attempt in monitor.attempts]
            logs = [log for history in histories for log in history.ranks.values() if log.running]
            # Python runs no handler while it waits in a collective.
            is_blocked = bool(logs) and all(log.waits for log in logs)
            if is_patient:
                is_blocked = is_blocked and any(map(is_provable, histories))
            is_over = (
                idle.has_stalled(monitor.history, now) if is_patient else now - asked_at >= _FOR_HANDLERS
            )
            if is_over or (since_blocked(is_blocked, now) >= _FOR_BLOCKED_RANKS and is_blocked):
                return

    def _follow(self, report: Report) -> Ending:
        job, monitor, stall, timeout = self._job, self._monitor, self._stall, self._job.limits.timeout
        started = now = self._clock()
        stopwatch = Stopwatch(now)
        while not self._signals:
            monitor.sleep(poll_seconds(now - started, self._clock() - now), self._signals)
            now = self._clock()
            monitor.refresh()
            if self._signals:
                break
            if elsewhere := self._ended_elsewhere():
                return elsewhere
            age, found = stopwatch.read(now), self._find(now)
            if found and self._ends_the_job(found, age):
                if found.reason == "exited" or not self._is_left_to_restart():
                    return found
                self._report(report, found, age, LeftToRestart(monitor.is_in_a_notebook()))
                monitor.kill_for_restart(found)
            elif timeout is not None and age >= timeout and not monitor.has_been_debugged():
                found, timeout = self._standing() or Ending("timeout", timeout), None
                if not job.report_only:
                    return found
                if found.reason == "timeout":
                    self._report(report, found, age, LeftRunning())
            elif found and self._is_news(found):
                will_end = found.reason == "proof" and not job.report_only
                self._report(report, found, age, LeftRunning(self._grace_now() if will_end else 0.0))
            elif self._has_waited_long(age) and not self._standing():
                self._report(report, Ending("waiting", stall.limit), age, LeftRunning())
        return (self._standing() or Ending("signal"))._replace(signal=self._signals[0])

    def _find(self, now: float) -> Ending | None:
        found = self._proven(now) or self._exited(now)
        history, limit = self._monitor.history, self._stall.limit
        has_stalled = self._has_stalled(now) and not device_waits.ranks_behind_a_kernel(history)
        has_spun = self._spin.has_spun(history, self._stall.latest_work, now)
        self._forget_outdated_report(found)
        if found or has_stalled:
            return found or Ending("stall", limit)
        return Ending("spinning", limit) if has_spun else None

    def _ends_the_job(self, found: Ending, age: float) -> bool:
        job = self._job
        if found.reason in ("exited", "spinning") or job.report_only:
            return found.reason == "exited"
        if found.reason == "stall":
            return job.limits.stall is not None
        grace = self._grace_now()
        if not grace or any(log.died for log in self._monitor.history.ranks.values()):
            return True
        # A wrong proof would cost a long job, and a right one may leave a rank writing its checkpoint.
        since_report = age - self._reported.age if self._reported and not self._is_news(found) else 0.0
        return min(since_report, self._stall.idle) >= grace

    def _is_left_to_restart(self) -> bool:
        return self._monitor.has_restarts_left() or self._monitor.is_in_a_notebook()

    def _grace_now(self) -> float:
        """For how long a proof waits, in which nothing moves. A rank that may not be stuck gets as long as any."""
        return self._stall.limit if device_waits.may_run_on(self._monitor.history) else self._grace

    def _report(self, report: Report, found: Ending, age: float, note: Note) -> None:
        monitor = self._monitor
        if found.reason in ("proof", "stall", "spinning"):
            self._reported = _Reported(found, monitor.current, age, self._moved_at(found))
        self._waits.dismiss()
        monitor.take_stacks(children=found.reason != "proof")
        monitor.wait_for_peers(_FOR_PEERS, to_end=False)
        report(found, note)

    def _standing(self) -> Ending | None:
        """A finding that left the job running, and still holds."""
        return self._reported.ending if self._reported else None

    def _is_news(self, found: Ending) -> bool:
        standing = self._standing()
        return standing is None or _REASONS.index(found.reason) > _REASONS.index(standing.reason)

    def _moved_at(self, found: Ending) -> float:
        """When the job last got anywhere. Spinning takes CPU time, which is progress to the stall timer."""
        return self._spin.moved_at if found.reason == "spinning" else self._stall.moved_at

    def _forget_outdated_report(self, found: Ending | None) -> None:
        if reported := self._reported:
            has_moved = self._moved_at(reported.ending) != reported.moved_at
            is_still_proven = reported.ending.reason == "proof" and found is not None
            if self._monitor.current is not reported.attempt or (has_moved and not is_still_proven):
                self._reported = None

    def _has_waited_long(self, age: float) -> bool:
        """A job that stands still is about to be reported as a stall, which says more."""
        monitor, history = self._monitor, self._monitor.history
        return (
            self._waits.has_waited_long(history, age)
            and self._stall.idle < self._stall.limit / 2
            and not any(log.paused for log in history.ranks.values())
            and not monitor.is_paused(ask_stacks=True)
        )

    def _ended_elsewhere(self) -> Ending | None:
        """The ending for which another node has ended its ranks of the current attempt."""
        attempt = None if self._job.report_only else self._monitor.current
        folders = {member.folder for member in attempt.members.values()} if attempt else set()
        endings = (state.ending for name, state in self._monitor.peers.states.items() if name in folders)
        reasons = ("proof", "stall", "spinning", "timeout")
        return next((e for e in endings if e and e.reason in reasons and not e.signal), None)

    def _proven(self, now: float) -> Ending | None:
        for attempt in self._monitor.attempts:
            history = attempt.history
            check_threads = functools.partial(self._monitor.check_threads, attempt)
            timer = self._proofs.setdefault(attempt, ProofTimer())
            if history.is_running and timer.is_proven(history, now, check_threads):
                # What follows a failure is the business of the job's own launcher, which may restart it.
                has_failed = any(
                    log.died or log.stopped_at for log in history.ranks.values() if not log.absent
                )
                if not (self._job.is_watched and has_failed):
                    return Ending("proof")
        return Ending("proof") if self._job.is_watched and self._is_failure_ignored(now) else None

    def _is_failure_ignored(self, now: float) -> bool:
        """Whether a rank has died, its peers wait for ever, and no launcher does anything about it."""
        attempt, history = self._monitor.current, self._monitor.history
        members, logs = attempt.members.values() if attempt else (), history.ranks.values()
        is_managed = any(member.restart is not None or member.stage == "expected" for member in members)
        is_ignored = (
            not is_managed and any(log.died for log in logs) and not any(log.stopped_at for log in logs)
        )
        seconds = self._since_ignored(is_ignored, now)
        return is_ignored and seconds >= _FOR_THE_LAUNCHER and bool(wait_graph.endless_waits(history))

    def _exited(self, now: float) -> Ending | None:
        is_over = self._is_command_over(now) if self._job.is_watched else self._are_ranks_over(now)
        status = self._launcher.status if self._launcher.knows_status else None
        return Ending("exited", status=status) if is_over else None

    def _are_ranks_over(self, now: float) -> bool:
        """Whether all have exited, or one has crashed: as under torchrun, that ends the job."""
        history = self._monitor.history
        if not any(log.exit_code for log in history.ranks.values()) or not history.is_running:
            return not history.is_running
        is_explained = any(log.gone for log in failures.failed_ranks(history, own_fault=True))
        return self._since_crash(True, now) >= (
            _FOR_OTHER_FAILURES if is_explained else _FOR_THE_FIRST_FAILURE
        )

    def _is_command_over(self, now: float) -> bool:
        """Whether it has exited, and has left nothing running that is worth waiting for."""
        status, monitor, history = self._launcher.status, self._monitor, self._monitor.history
        if status is None:
            return False
        patience = 0.0
        if living := monitor.living():
            # Any program that the script left running has the rank variables too.
            patience = math.inf if any(rank.stage != "expected" for rank in living) else _FOR_RANKS_TO_JOIN
            patience = patience if status == 0 or self._job.report_only else _FOR_STRAGGLERS
        elif monitor.spans_nodes():
            if history.is_running and monitor.peers.listening(now):
                patience = math.inf if status == 0 else _FOR_PEERS
            elif history.absent and any(log.formed for log in history.ranks.values()):
                patience = _FOR_PEERS
        elif not monitor.attempts and monitor.inspector.has_descendants(self._launcher.root_pid):
            patience = _FOR_STRAGGLERS
        return self._since_exit(True, now) >= patience

    def _has_stalled(self, now: float) -> bool:
        monitor, history, stall = self._monitor, self._monitor.history, self._stall
        others = (attempt.history for attempt in monitor.attempts if attempt.history is not history)
        progress = sum(log.progress for other in others for log in other.ranks.values())
        stalled = stall.has_stalled(
            history, now, (progress, *(p.work for p in monitor.peers.states.values()))
        )
        monitor.state.work = stall.work
        # This node may be done, and waiting for one that we cannot see.
        return stalled and (history.is_running or not history.absent)
