"""When a proof or a stall counts. Time is passed in, so nothing here reads a clock or sleeps."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Mapping

from hangproof.judge import batches, nccl_startup
from hangproof.judge.proofs import device_waits, matching, stream_replay, wait_graph
from hangproof.model.history import Call, History, Wait
from hangproof.supervise.activity import Work

# A proof needs no waiting, but the blame is better once every rank has shown what it does.
_FOR_LATE_RANKS = 0.6
# Calls that differ only in their arguments lead to an abort, a hang or nothing. See which.
_FOR_THE_SYMPTOM = 0.2
# A host that is still inside a call may be about to have it rejected.
_FOR_A_REJECTION = 0.6
# A rank's ledger may show a wait that has just ended, as ledgers are read one after another.
_FOR_A_STALE_WAIT = 0.05
# gloo raises when a peer has gone, and the job may catch that and go on.
_FOR_A_LOST_CONNECTION = 0.3
_BETWEEN_THREAD_CHECKS = 0.5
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
        self._since_mismatch, self._since_entered, self._since_wait = Since(), Since(), Since()
        self._checked_at = -math.inf

    def is_proven(self, history: History, now: float, check_threads: Callable[[set[int]], None]) -> bool:
        """`check_threads` looks at these live ranks, and brings the history up to date."""
        if not history.is_complete:
            return False
        mismatch = next(iter(matching.mismatches(history)), None)
        seconds = self._since_mismatch(mismatch is not None, now)
        if mismatch:
            if any(not history.ranks[rank].gone for rank in history.yet_to_call(mismatch.one)):
                return seconds >= _FOR_LATE_RANKS
            return matching.leads_to_deadlock(history, mismatch) or seconds >= _FOR_THE_SYMPTOM
        entered = matching.mismatch_in_entered_calls(history)
        if self._since_entered(entered, now) >= _FOR_A_REJECTION and entered:
            return True
        suspects = wait_graph.endless_waits(history, but_for_threads=True)
        seconds = self._since_wait(suspects[0].call if suspects else None, now)
        if not suspects or seconds < _patience(history):
            return False
        # A thread that was active may have ended since. A rank that cannot answer is judged by its ledger.
        unchecked = {
            wait.call.rank for wait in suspects if history.ranks[wait.call.rank].active_threads is None
        }
        is_due = now - self._checked_at >= _BETWEEN_THREAD_CHECKS or self._checked_at < now - seconds
        if is_due and (unchecked or not wait_graph.endless_waits(history)):
            self._checked_at = now
            check_threads({wait.call.rank for wait in suspects})
        return not {wait.call for wait in suspects}.isdisjoint(
            w.call for w in wait_graph.endless_waits(history)
        )


def _patience(history: History) -> float:
    """For how long waits that seem endless must have lasted."""
    logs = history.ranks.values()
    if any(log.died for log in logs):
        return math.inf
    if any(not log.gone and not log.waits for log in logs):
        return _FOR_LATE_RANKS
    return _FOR_A_LOST_CONNECTION if any(log.gone for log in logs) else _FOR_A_STALE_WAIT


class WaitTimer:
    """Finds a rank that has waited in one call for the whole limit, whatever the others do."""

    def __init__(self, limit: float) -> None:
        self._limit, self._looked_at = limit, 0.0
        self._seen_at: dict[Call, float] = {}

    def has_waited_long(self, history: History, now: float) -> bool:
        is_due = any(self._looked_at < seen + self._limit <= now for seen in self._seen_at.values())
        # Seldom, as replaying NCCL's streams is costly.
        if is_due or now - self._looked_at >= self._limit / 8:
            self._looked_at = now
            waits = wait_graph.waits_for_peers(stream_replay.as_devices_see_it(history))
            # A thread may listen for a message that is not due yet.
            calls = (wait.call for wait in waits if wait.call.is_collective or wait.call.thread == 0)
            self._seen_at = {call: self._seen_at.get(call, now) for call in calls}
            return any(now >= seen + self._limit for seen in self._seen_at.values())
        return False

    def dismiss(self) -> None:
        """The current waits have been reported."""
        self._seen_at = dict.fromkeys(self._seen_at, math.inf)


class StallTimer:
    """The time since the job got anywhere: by its ledgers, or failing that, by its CPU time and I/O."""

    def __init__(
        self,
        limit: float,
        work: Callable[[], Mapping[int, Work]],
        sample_stacks: Callable[[set[int]], Hashable],
        is_paused: Callable[[bool], bool] = lambda _: False,
    ) -> None:
        """`work` is by rank. `is_paused` is told whether the time is up, as only then is it worth asking for stacks."""
        self.limit = limit
        self.work = 0  # how often the ranks were found working with nothing new in their ledgers
        self.moved_at = 0.0
        self.idle = 0.0  # the seconds without progress, as of the last look at the processes
        self.latest_work: Mapping[int, Work] | None = None  # at that look, unless a ledger has grown since
        self._work, self._sample_stacks, self._is_paused = work, sample_stacks, is_paused
        self._interval = min(limit / 4, _LONGEST_GAP)  # between those looks
        self._quiet = 0.0  # the same, up to now
        self._now: float | None = None
        self._looked_at = 0.0
        self._progress: Hashable = None
        self._thread_calls: dict[int, Counter[int]] = {}
        self._stacks: Hashable = None

    def has_stalled(self, history: History, now: float, elsewhere: Hashable = None) -> bool:
        """`elsewhere` changes with any progress outside this history."""
        self._quiet += min(now - self._now, self._interval) if self._now is not None else 0.0
        self._now = now
        progress = (elsewhere, *((log.advances, log.gone) for log in history.ranks.values()))
        if progress != self._progress or any(log.paused and not log.gone for log in history.ranks.values()):
            self._progress, self._stacks, self.latest_work = progress, None, None
            self.idle, self._quiet, self._looked_at, self.moved_at = 0.0, 0.0, now, now
        elif now - self._looked_at >= self._interval:
            self._looked_at = now
            if self._is_working(history) or self._is_paused(self._quiet >= self.limit):
                self._quiet, self.moved_at, self.work = 0.0, now, self.work + 1
            self.idle = self._quiet
            return self.idle >= self.limit
        return False

    def _is_working(self, history: History) -> bool:
        self.latest_work = work = self._work()
        hosts, history = history.ranks, stream_replay.as_devices_see_it(history)
        waits = wait_graph.waits_for_peers(history)
        if self._have_other_threads_called(history, work, is_anyone_waiting=bool(waits)):
            return True
        # A rank whose call was buffered has gone on, to write a checkpoint for instance.
        givers = {wait.call.rank for wait in waits if device_waits.may_be_buffered(wait.call)}
        for rank, done in work.items():
            is_working = done.moves_data or (done.by_helpers and not done.by_main_thread)
            if rank in givers and not hosts[rank].waits and is_working:
                return True
        # A rank that waits for a peer gets no further by what its other threads do, unless they are to end the wait.
        spinning = _may_spin(history, waits)
        blocked = spinning | {wait.call.rank for wait in waits if wait.call.thread == 0}
        in_a_cycle = {wait.call.rank for wait in wait_graph.endless_waits(history, but_for_threads=True)}
        for rank, done in work.items():
            if rank in history.ranks and history.ranks[rank].gap and done.has_io:
                return True  # which is all that shows of its calls
            if (done.by_main_thread and rank not in blocked) or (
                done.by_helpers and (rank not in blocked or rank in in_a_cycle - spinning)
            ):
                return True
        # CPU time in a rank that may spin is work only if its stack changes.
        busy = {rank for rank in blocked if rank in work and work[rank].by_main_thread}
        if not busy or self._quiet < self.limit / 4:
            return False
        before, self._stacks = self._stacks, self._sample_stacks(busy)
        return before is not None and before != self._stacks

    def _have_other_threads_called(
        self, history: History, work: Mapping[int, Work], is_anyone_waiting: bool
    ) -> bool:
        """A heartbeat may make collectives of its own. They do nothing for a rank that waits."""
        before = self._thread_calls
        self._thread_calls = {rank: log.thread_calls.copy() for rank, log in history.ranks.items()}
        return any(
            not is_anyone_waiting or thread not in work.get(rank, Work()).pollers
            for rank, calls in self._thread_calls.items()
            for thread in calls - before.get(rank, Counter())
        )


class SpinTimer:
    """Finds hosts that have waited for their GPUs for the whole limit, with no call known to be at fault.

    A long kernel looks just the same, so this is worth a report and no more.
    """

    def __init__(self, limit: float, sample_main_stacks: Callable[[set[int]], Hashable]) -> None:
        self.moved_at = 0.0
        self._limit, self._sample_main_stacks = limit, sample_main_stacks
        self._work: Mapping[int, Work] | None = None
        self._stacks: Hashable = None

    def has_spun(self, history: History, work: Mapping[int, Work] | None, now: float) -> bool:
        """`work` is from the stall timer's latest look. None if a ledger has grown since."""
        if work is not None and work is self._work:
            return False
        self._work = work
        is_waiting = work is not None and _is_waiting_for_devices(history, work)
        stacks = self._sample_main_stacks(set(history.ranks)) if is_waiting else None
        if stacks is None or (self._stacks is not None and stacks != self._stacks):
            self.moved_at = now
        self._stacks = stacks
        return now - self.moved_at >= self._limit


def _is_waiting_for_devices(history: History, work: Mapping[int, Work]) -> bool:
    if device_waits.ranks_behind_a_kernel(history):
        return True
    on_gpus = [work[rank] for rank, log in history.ranks.items() if log.placements and rank in work]
    spins = any(done.by_main_thread and not done.moves_data for done in on_gpus)
    return spins and not wait_graph.waits_for_peers(stream_replay.as_devices_see_it(history))


def _may_spin(history: History, waits: list[Wait]) -> set[int]:
    """The ranks whose hosts may be waiting for NCCL, which takes a whole core."""
    awaited = {rank for wait in waits for rank in wait_graph.missing_ranks(history, wait.call)}
    connecting = {*nccl_startup.first_calls(history), *batches.connecting_ranks(history)}
    return connecting | {
        rank
        for rank, call in wait_graph.pending_calls(history).items()
        if call.group.queues
        and (history.absent or wait_graph.missing_ranks(history, call))
        and (history.ranks[rank].waits or rank not in awaited)  # or else it works beside an async call
    }
