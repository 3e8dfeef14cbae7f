"""The one loop: follow a job until there is something to say, and decide whether that ends it.

A job that we launch is a watched job with one attempt, for which we also play the launcher's part.
"""

from __future__ import annotations

import math
import signal
import weakref
from collections.abc import Callable, Sequence

from hangproof.judge import failures
from hangproof.judge.diagnose import is_provable
from hangproof.judge.proofs import wait_graph
from hangproof.launch.launcher import Launcher
from hangproof.model.ending import Ending
from hangproof.model.job import DEFAULT_STALL, Job
from hangproof.runs.attempt import Attempt
from hangproof.supervise.monitor import Monitor
from hangproof.supervise.timers import ProofTimer, Since, StallTimer, Stopwatch, poll_seconds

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
        self._since_crash, self._since_ignored, self._since_exit = Since(), Since(), Since()

    def run(self, report: Callable[[Ending], None]) -> Ending:
        """Follow the job to its ending, and freeze its picture. `report` gets those that leave it running."""
        ending = self._follow(report)
        self._monitor.take_stacks(children=ending.reason != "proof", ending=ending)
        # The other nodes must save their pictures before we kill the ranks that theirs are connected to.
        seconds = 0 if ending.reason == "exited" else _FOR_PEERS
        self._monitor.wait_for_peers(seconds, to_end=not ending.signal)
        return ending

    def ask_to_stop(self, ending: Ending) -> None:
        """Pass a signal on, or as torchrun would, terminate the peers of a failed rank. Give handlers their turn."""
        job, launcher, monitor = self._job, self._launcher, self._monitor
        if not ending.signal and (job.is_watched or ending.reason != "exited"):
            return
        monitor.follow_again()
        launcher.send(ending.signal or signal.SIGTERM, to_group=True)
        # A scheduler's SIGTERM means that the command may go on for as long as it is getting somewhere.
        is_patient = job.is_watched and ending.signal != signal.SIGINT
        idle = StallTimer(_FOR_IDLE_HANDLERS, monitor.busy_ranks, sample_stacks=lambda _: None)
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

    def _follow(self, report: Callable[[Ending], None]) -> Ending:
        job, monitor, timeout = self._job, self._monitor, self._job.limits.timeout
        stall = StallTimer(
            job.limits.stall or DEFAULT_STALL, monitor.busy_ranks, monitor.sample_stacks, monitor.is_paused
        )
        started = now = self._clock()
        stopwatch = Stopwatch(now)
        reported: Ending | None = None  # a finding that left the job running, and still holds
        reported_attempt, reported_at = None, 0.0
        while not self._signals:
            self._launcher.wait(poll_seconds(now - started, self._clock() - now))
            now = self._clock()
            monitor.refresh()
            if self._signals:
                break
            found = self._ended_elsewhere() or self._proven(now) or self._exited(now)
            if self._has_stalled(stall, now) and not found:
                found = Ending("stall", stall.limit)
            if reported and (
                monitor.current is not reported_attempt
                or (reported.reason == "stall" and stall.moved_at != reported_at)
            ):
                reported = None
            if found and self._ends_the_job(found):
                return found
            if timeout is not None and stopwatch.read(now) >= timeout:
                found, timeout = reported or Ending("timeout", timeout), None
                if not job.report_only:
                    return found
            if found and (reported is None or (found.reason == "proof" and reported.reason != "proof")):
                reported = None if found.reason == "timeout" else found
                reported_attempt, reported_at = monitor.current, stall.moved_at
                monitor.take_stacks(children=found.reason != "proof")
                monitor.wait_for_peers(_FOR_PEERS, to_end=False)
                report(found)
        return (reported or Ending("signal"))._replace(signal=self._signals[0])

    def _ends_the_job(self, found: Ending) -> bool:
        only_suspected = (
            found.reason == "stall" and self._job.limits.stall is None and not self._ended_elsewhere()
        )
        return found.reason == "exited" or not (self._job.report_only or only_suspected)

    def _ended_elsewhere(self) -> Ending | None:
        """The ending for which another node has ended its ranks of the current attempt."""
        attempt = None if self._job.report_only else self._monitor.current
        folders = {member.folder for member in attempt.members.values()} if attempt else set()
        endings = (state.ending for name, state in self._monitor.peers.states.items() if name in folders)
        return next(
            (e for e in endings if e and e.reason in ("proof", "stall", "timeout") and not e.signal), None
        )

    def _proven(self, now: float) -> Ending | None:
        for attempt in self._monitor.attempts:
            history = attempt.history
            if history.is_running and self._proofs.setdefault(attempt, ProofTimer()).is_proven(history, now):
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
        return Ending("exited", status=self._launcher.status) if is_over else None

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

    def _has_stalled(self, stall: StallTimer, now: float) -> bool:
        monitor, history = self._monitor, self._monitor.history
        progress = sum(log.progress for attempt in monitor.attempts for log in attempt.history.ranks.values())
        stalled = stall.has_stalled(
            history, now, (progress, *(p.work for p in monitor.peers.states.values()))
        )
        monitor.state.work = stall.work
        # This node may be done, and waiting for one that we cannot see.
        return stalled and (history.is_running or not history.absent)
