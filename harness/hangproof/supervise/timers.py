"""When a proof or a stall counts. Time is passed in, so nothing here reads a clock or sleeps."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from hangproof.judge import nccl_startup
from hangproof.judge.proofs import matching, stream_replay, wait_graph
from hangproof.model.history import History

# A proof needs no waiting, but the blame is better once every rank has shown what it does.
_FOR_LATE_RANKS = 0.6
# Calls that differ only in their arguments lead to an abort, a hang or nothing. See which.
_FOR_THE_SYMPTOM = 0.2
# A rank's ledger may show a wait that has just ended.
_FOR_A_STALE_WAIT = 0.1
# gloo raises when a peer has gone, and the job may catch that and go on.
_FOR_A_LOST_CONNECTION = 0.3
# A longer gap between two polls means that the supervisor was suspended, and perhaps the job with it.
_LONGEST_GAP = 2.0


def poll_seconds(age: float, last_round: float) -> float:
    """How long to sleep: little while a job is young, as tests are, and more after a costly round."""
    return max(0.02 if age < 2 else 0.05, min(last_round, 0.1))


class Stopwatch:
    """The time for which the job has run, without any in which it was suspended."""

    def __init__(self, now: float) -> None:
        self._now, self._seconds = now, 0.0

    def read(self, now: float) -> float:
        self._seconds += min(now - self._now, _LONGEST_GAP)
        self._now = now
        return self._seconds


class Since:
    """Call it with a value, and it returns for how long that has been the value."""

    def __init__(self) -> None:
        self._value: Hashable = None
        self._changed_at = 0.0

    def __call__(self, value: Hashable, now: float) -> float:
        if value != self._value:
            self._value, self._changed_at = value, now
        return now - self._changed_at


class ProofTimer:
    """Holds a proof back for a moment, in which the ranks may show more."""

    def __init__(self) -> None:
        self._since_mismatch, self._since_wait = Since(), Since()

    def is_proven(self, history: History, now: float) -> bool:
        if not history.is_complete:
            return False
        logs = history.ranks.values()
        mismatch = next(iter(matching.mismatches(history)), None)
        seconds = self._since_mismatch(mismatch is not None, now)
        if mismatch:
            if any(not history.ranks[rank].gone for rank in history.yet_to_call(mismatch.one)):
                return seconds >= _FOR_LATE_RANKS
            return matching.leads_to_deadlock(history, mismatch) or seconds >= _FOR_THE_SYMPTOM
        endless = wait_graph.endless_waits(history)
        seconds = self._since_wait(endless[0].call if endless else None, now)
        if not endless or any(log.died for log in logs):
            return False
        if any(not log.gone and not log.waits for log in logs):
            return seconds >= _FOR_LATE_RANKS
        return seconds >= (_FOR_A_LOST_CONNECTION if any(log.gone for log in logs) else _FOR_A_STALE_WAIT)


class StallTimer:
    """The time since any rank got anywhere: by its ledger, or failing that, by its CPU time and I/O."""

    def __init__(
        self,
        limit: float,
        busy_ranks: Callable[[], set[int]],
        sample_stacks: Callable[[set[int]], Hashable],
        is_paused: Callable[[bool], bool] = lambda _: False,
    ) -> None:
        """`is_paused` is told whether the time is up, as only then is it worth asking for stacks."""
        self.limit = limit
        self.work = 0  # how often the ranks were found working with nothing new in their ledgers
        self.moved_at = 0.0
        self._busy_ranks, self._sample_stacks, self._is_paused = busy_ranks, sample_stacks, is_paused
        self._interval = min(limit / 4, _LONGEST_GAP)  # between looks at the processes
        self._idle = 0.0
        self._now: float | None = None
        self._looked_at = 0.0
        self._progress: Hashable = None
        self._stacks: Hashable = None

    def has_stalled(self, history: History, now: float, elsewhere: Hashable = None) -> bool:
        """`elsewhere` changes with any progress outside this history."""
        self._idle += min(now - self._now, self._interval) if self._now is not None else 0.0
        self._now = now
        progress = (elsewhere, *((log.progress, log.gone) for log in history.ranks.values()))
        if progress != self._progress or any(log.paused and not log.gone for log in history.ranks.values()):
            self._progress, self._stacks = progress, None
            self._idle, self._looked_at, self.moved_at = 0.0, now, now
        elif now - self._looked_at >= self._interval:
            self._looked_at = now
            if self._is_working(history) or self._is_paused(self._idle >= self.limit):
                self._idle, self.moved_at, self.work = 0.0, now, self.work + 1
            return self._idle >= self.limit
        return False

    def _is_working(self, history: History) -> bool:
        busy = self._busy_ranks()
        if not busy:
            return False
        # A rank spins while NCCL waits, so its CPU time is work only if its stack changes.
        history = stream_replay.as_devices_see_it(history)
        waiting = {
            rank
            for rank, call in wait_graph.pending_calls(history).items()
            if history.absent or wait_graph.missing_ranks(history, call)
        }
        if busy - waiting - nccl_startup.first_calls(history).keys():
            return True
        if self._idle < self.limit / 4:
            return False
        before, self._stacks = self._stacks, self._sample_stacks(busy)
        return before is not None and before != self._stacks
