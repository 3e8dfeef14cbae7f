"""When to stop watching. Time is passed in."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from hangproof.judge import failures, machine, queues, waiting
from hangproof.judge.referee import Referee
from hangproof.model.history import History

# A proof needs no waiting, but the blame is better once every rank has shown what it does.
_FOR_LATE_RANKS = 0.6
# Calls that differ only in their arguments lead to an abort, a hang or nothing. See which.
_FOR_THE_SYMPTOM = 0.2
# A rank's ledger may show a wait that has just ended.
_FOR_A_STALE_WAIT = 0.1
# gloo raises when a peer has gone, and the job may catch that and go on.
_FOR_A_LOST_CONNECTION = 0.3
# After a crash: for ranks that are about to fail in the same way, or for the one that failed first to exit.
_FOR_OTHER_FAILURES = 1.0
_FOR_THE_FIRST_FAILURE = 5.0
_LONGEST_GAP = 2.0


def poll_seconds(age: float, last_round: float) -> float:
    """Look often while a job is young, as tests are. A costly round earns a longer rest."""
    return max(0.02 if age < 2 else 0.05, min(last_round, 0.1))


class Stopwatch:
    """The time for which the job has run. A long gap between looks means that it was suspended, with us."""

    def __init__(self, now: float) -> None:
        self._now, self._seconds = now, 0.0

    def read(self, now: float) -> float:
        self._seconds += min(now - self._now, _LONGEST_GAP)
        self._now = now
        return self._seconds


class _Since:
    """How long something has stayed the same."""

    def __init__(self) -> None:
        self._what: Hashable = None
        self._when = 0.0

    def __call__(self, what: Hashable, now: float) -> float:
        if what != self._what:
            self._what, self._when = what, now
        return now - self._when


class ProofClock:
    def __init__(self) -> None:
        self._mismatch, self._waits, self._crash = _Since(), _Since(), _Since()

    def is_proven(self, referee: Referee, now: float) -> bool:
        history = referee.history
        if any(log.gap for log in history.ranks.values()):
            referee.mismatches()  # it also keeps the history bounded
            return False
        mismatch = next(iter(referee.mismatches()), None)
        seconds = self._mismatch(mismatch is not None, now)
        if mismatch:
            if any(not history.ranks[rank].gone for rank in history.yet_to_call(mismatch.one)):
                return seconds >= _FOR_LATE_RANKS
            return referee.is_blocked_by(mismatch) or seconds >= _FOR_THE_SYMPTOM
        endless = waiting.endless_waits(history)
        seconds = self._waits(endless[0].call if endless else None, now)
        if not endless or any(log.died for log in history.ranks.values()):
            return False
        if any(not log.gone and not log.waits for log in history.ranks.values()):
            return seconds >= _FOR_LATE_RANKS
        anyone_gone = any(log.gone for log in history.ranks.values())
        return seconds >= (_FOR_A_LOST_CONNECTION if anyone_gone else _FOR_A_STALE_WAIT)

    def has_crashed(self, history: History, now: float) -> bool:
        """As under torchrun, one rank's failure ends the job."""
        crashed = any(log.exit_code for log in history.ranks.values())
        seconds = self._crash(crashed, now)
        if not crashed:
            return False
        explained = any(log.gone for log in failures.failed_ranks(history, own_fault=True))
        return seconds >= (_FOR_OTHER_FAILURES if explained else _FOR_THE_FIRST_FAILURE)


class StallClock:
    """The time since any rank got anywhere."""

    def __init__(
        self,
        limit: float,
        busy_ranks: Callable[[float], set[int]],
        stacks: Callable[[set[int]], Hashable],
        is_paused: Callable[[bool], bool] = lambda _: False,
    ) -> None:
        """`is_paused` is told whether the time is up, as only then is it worth asking for stacks."""
        self._is_paused = is_paused
        self.limit = limit
        self.work = 0  # looks at which the ranks were found working
        self.moved_at = 0.0
        self._busy_ranks, self._stacks = busy_ranks, stacks
        self._interval = min(limit / 4, _LONGEST_GAP)
        self._idle = 0.0
        self._now: float | None = None
        self._looked = 0.0
        self._marks: Hashable = None
        self._spinning: Hashable = None

    def has_stalled(self, history: History, now: float, elsewhere: Hashable = None) -> bool:
        """`elsewhere` changes with any progress outside this history."""
        # A long gap between looks means that the supervisor was suspended, and perhaps the job with it.
        self._idle += min(now - self._now, self._interval) if self._now is not None else 0.0
        self._now = now
        marks = (elsewhere, *((log.progress, log.gone) for log in history.ranks.values()))
        if marks != self._marks or any(log.paused and not log.gone for log in history.ranks.values()):
            self._marks, self._idle, self._looked, self._spinning = marks, 0.0, now, None
            self.moved_at = now
        elif now - self._looked >= self._interval:
            self._looked = now
            if self._is_working(history, now) or self._is_paused(self._idle >= self.limit):
                self._idle, self.moved_at, self.work = 0.0, now, self.work + 1
            return self._idle >= self.limit
        return False

    def _is_working(self, history: History, now: float) -> bool:
        busy = self._busy_ranks(now)
        history = queues.as_the_devices_see_it(history) if busy else history
        pending = waiting.pending_calls(history) if busy else {}
        # A rank spins while NCCL waits, so its CPU time is work only if its stack changes.
        suspects = {
            rank
            for rank in busy
            if rank in pending and (history.absent or waiting.missing_ranks(history, pending[rank]))
        }
        suspects |= busy & machine.first_calls(history).keys()
        if busy - suspects:
            return True
        if not suspects or self._idle < self.limit / 4:
            return False
        before, self._spinning = self._spinning, self._stacks(suspects)
        return before is not None and before != self._spinning
