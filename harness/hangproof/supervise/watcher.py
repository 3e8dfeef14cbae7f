"""Decide when there is something to say about a watched job, and whether that ends it."""

from __future__ import annotations

import math
import signal
import time
import weakref
from collections.abc import Callable, Sequence

from hangproof.judge import attempts, waiting
from hangproof.judge.referee import Referee
from hangproof.launch import processes
from hangproof.launch.command import Command
from hangproof.model.diagnosis import Ending
from hangproof.model.history import History
from hangproof.model.job import DEFAULT_STALL, Job
from hangproof.runs.sources import SourceStore
from hangproof.supervise.lookout import Lookout
from hangproof.supervise.supervisor import BLOCKED_SECONDS, GRACE_SECONDS
from hangproof.supervise.timers import ProofClock, StallClock, Stopwatch, poll_seconds

_FOR_PEERS = 3.0  # to show their stacks, or to be found
_FOR_STRAGGLERS = 1.0  # a script may exit before the ranks that it put in the background have started
_FOR_RANKS_TO_JOIN = 30.0
_FOR_THE_LAUNCHER = 10.0  # to act on a failed rank. Lightning's looks every 5 s
_IDLE_AFTER_SIGTERM = 30.0  # as long as torchrun gives its workers


class Watcher:
    def __init__(self, job: Job, command: Command, lookout: Lookout, signals: Sequence[int]) -> None:
        self._job, self._command, self._lookout, self._signals = job, command, lookout, signals
        self._proofs: weakref.WeakKeyDictionary[Referee, ProofClock] = weakref.WeakKeyDictionary()
        self._exited_at: float | None = None
        self._crashed_at: float | None = None

    def watch(self, report: Callable[[Ending], None]) -> Ending:
        """`report` is called for each finding that leaves the job running."""
        job, lookout = self._job, self._lookout
        stall = StallClock(
            job.limits.stall or DEFAULT_STALL, lookout.busy_ranks, lookout.sample, lookout.is_paused
        )
        started = now = time.monotonic()
        stopwatch = Stopwatch(now)
        standing: Ending | None = None
        attempt, reported_at, timed_out = None, 0.0, False
        while not self._signals:
            self._command.wait(poll_seconds(now - started, time.monotonic() - now))
            lookout.refresh(now := time.monotonic())
            if self._signals:
                break
            found = self._ended_elsewhere() or self._proven(now) or self._exited(now)
            stalled = self._has_stalled(stall, now)
            if standing and (
                lookout.current is not attempt
                or (standing.reason == "stall" and stall.moved_at != reported_at)
            ):
                standing = None
            if not found and stalled:
                found = Ending("stall", stall.limit)
            if found and self._ends(found):
                return found
            if job.limits.timeout is not None and stopwatch.read(now) >= job.limits.timeout and not timed_out:
                found, timed_out = standing or Ending("timeout", job.limits.timeout), True
                if not job.report_only:
                    return found
            if found and (standing is None or (found.reason == "proof" != standing.reason)):
                standing = None if found.reason == "timeout" else found
                attempt, reported_at = lookout.current, stall.moved_at
                lookout.take_stacks(children=found.reason != "proof")
                lookout.wait_for_peers(_FOR_PEERS, ended=False)
                report(found)
        return (standing or Ending("signal"))._replace(signal=self._signals[0])

    def freeze(self, ending: Ending) -> None:
        """Take the picture that the verdict rests on, and let the other nodes take theirs before we kill."""
        self._lookout.take_stacks(children=ending.reason != "proof", ending=ending)
        follow = ending.reason != "exited" and not ending.signal
        self._lookout.wait_for_peers(0 if ending.reason == "exited" else _FOR_PEERS, ended=follow)

    def ask_to_stop(self, ending: Ending) -> None:
        """Pass the signal on, and give handlers their turn: one may be saving a checkpoint."""
        command, lookout = self._command, self._lookout
        lookout.thaw()
        command.send(ending.signal, to_group=True)
        stall = StallClock(_IDLE_AFTER_SIGTERM, lookout.busy_ranks, lambda _: None)
        asked = moved = time.monotonic()
        signals = len(self._signals)
        while len(self._signals) == signals:
            command.wait(poll_seconds(0, 0))
            lookout.refresh(now := time.monotonic())
            referees = lookout.referees
            logs = [log for r in referees for log in r.history.ranks.values() if log.running]
            if command.status is not None and not lookout.living():
                return
            # Python runs no handler while it waits in a collective.
            blocked = bool(logs) and all(log.waits for log in logs)
            if ending.signal == signal.SIGINT:
                over = now - asked >= GRACE_SECONDS
            else:
                blocked = blocked and any(map(attempts.is_provable, referees))
                over = stall.has_stalled(self._history(), now)
            moved = moved if blocked else now
            if over or now - moved >= BLOCKED_SECONDS:
                return

    def _ends(self, found: Ending) -> bool:
        if found.reason == "exited":
            return True
        only_suspected = (
            found.reason == "stall" and self._job.limits.stall is None and not self._ended_elsewhere()
        )
        return not self._job.report_only and not only_suspected

    def _history(self) -> History:
        attempt = self._lookout.current
        return attempt.history if attempt else History({}, SourceStore())

    def _ended_elsewhere(self) -> Ending | None:
        attempt = self._lookout.current
        folders = {seat.folder for seat in attempt.seating.values()} if attempt else set()
        endings = (state.ending for name, state in self._lookout.peers.states.items() if name in folders)
        found = (e for e in endings if e and e.reason in ("proof", "stall", "timeout") and not e.signal)
        return None if self._job.report_only else next(found, None)

    def _proven(self, now: float) -> Ending | None:
        for referee in self._lookout.referees:
            logs = [log for log in referee.history.ranks.values() if not log.absent]
            running = [log for log in logs if not log.gone]
            proven = bool(running) and self._proofs.setdefault(referee, ProofClock()).is_proven(referee, now)
            # What follows a failure is the launcher's business: it may restart the job.
            if proven and not any(log.died or log.stopped_at for log in logs):
                return Ending("proof")
        return Ending("proof") if self._is_abandoned(now) else None

    def _is_abandoned(self, now: float) -> bool:
        """A rank has died, its peers wait for ever, and no launcher does anything about it."""
        attempt, history = self._lookout.current, self._history()
        seats = attempt.seating.values() if attempt else ()
        managed = any(seat.restart is not None or seat.stage == "expected" for seat in seats)
        logs = history.ranks.values()
        if managed or not any(log.died for log in logs) or any(log.stopped_at for log in logs):
            self._crashed_at = None
            return False
        self._crashed_at = self._crashed_at or now
        return now - self._crashed_at >= _FOR_THE_LAUNCHER and bool(waiting.endless_waits(history))

    def _exited(self, now: float) -> Ending | None:
        status, lookout = self._command.status, self._lookout
        if status is None:
            return None
        self._exited_at = self._exited_at or now
        waited, history = now - self._exited_at, self._history()
        if living := lookout.living():
            # Any program that the script left running has the rank variables too.
            joined = any(lookout.census.seats[stem].stage != "expected" for stem in living)
            patience = math.inf if joined else _FOR_RANKS_TO_JOIN
            waits = waited < (patience if status == 0 or self._job.report_only else _FOR_STRAGGLERS)
        elif lookout.spans_nodes():
            elsewhere = attempts.is_running(history) and bool(lookout.peers.listening(now))
            unfound = bool(history.absent) and any(log.formed for log in history.ranks.values())
            waits = (elsewhere and status == 0) or ((elsewhere or unfound) and waited < _FOR_PEERS)
        else:
            left = not lookout.referees and processes.descendants(
                self._command.guardian, processes.everything()
            )
            waits = bool(left) and waited < _FOR_STRAGGLERS
        return None if waits else Ending("exited", status=status)

    def _has_stalled(self, stall: StallClock, now: float) -> bool:
        lookout, history = self._lookout, self._history()
        others = [log.progress for referee in lookout.referees for log in referee.history.ranks.values()]
        elsewhere = (sum(others), *(peer.work for peer in lookout.peers.states.values()))
        stalled = stall.has_stalled(history, now, elsewhere)
        lookout.state.work = stall.work
        # This node may be done, and waiting for one that we cannot see.
        return stalled and (attempts.is_running(history) or not history.absent)
