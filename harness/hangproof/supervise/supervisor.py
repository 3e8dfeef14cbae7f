"""Watch a job until there is something to say, then stop it."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Hashable, Sequence

from hangproof.judge.referee import Referee
from hangproof.launch.ranks import Ranks
from hangproof.ledger.writer import note_abort
from hangproof.model.diagnosis import Ending
from hangproof.model.job import Limits
from hangproof.runs.attempt import RunRecord
from hangproof.runs.node import Fate
from hangproof.supervise import inspection, pauses
from hangproof.supervise.timers import ProofClock, StallClock, Stopwatch, poll_seconds

GRACE_SECONDS = 5.0  # for signal handlers, such as one that saves a checkpoint
BLOCKED_SECONDS = 0.5


class Supervisor:
    def __init__(self, ranks: Ranks, record: RunRecord, signals: Sequence[int]) -> None:
        self.referee = Referee(record.history)
        self._ranks, self._record, self._signals = ranks, record, signals

    def watch(self, limits: Limits) -> Ending:
        history, activity = self._record.history, inspection.Activity()
        proof = ProofClock()
        assert limits.stall
        stall = StallClock(
            limits.stall, lambda now: activity.busy(self._living(), now), self._sample, self._is_paused
        )
        started = now = time.monotonic()
        stopwatch = Stopwatch(now)
        while not self._signals:
            self._ranks.wait(poll_seconds(now - started, time.monotonic() - now))
            self._refresh()
            now = time.monotonic()
            if self._signals:
                break
            if not self._living() or proof.has_crashed(history, now):
                return Ending("exited")
            if proof.is_proven(self.referee, now):
                return Ending("proof")
            if stall.has_stalled(history, now):
                return Ending("stall", limits.stall)
            if limits.timeout is not None and stopwatch.read(now) >= limits.timeout:
                return Ending("timeout", limits.timeout)
        return Ending("signal", signal=self._signals[0])

    def take_stacks(self, ending: Ending) -> None:
        stems = {rank: seat.stem for rank, seat in self._record.seating.items()}
        taken = inspection.take_stacks(self._living(), children=ending.reason != "proof")
        for rank, log in self._record.history.ranks.items():
            died = (log.exit_code or 0) < 0 and rank in stems
            log.stacks = inspection.last_words(stems[rank]) if died else taken.get(rank, [])

    def ask_to_stop(self, ending: Ending) -> None:
        """Give handlers their turn, as torchrun would. This goes on reading into the history."""
        if ending.reason not in ("signal", "exited"):
            return
        for pid in self._living().values():
            with contextlib.suppress(OSError):
                os.killpg(pid, ending.signal or signal.SIGTERM)
        asked = moved = time.monotonic()
        signals = len(self._signals)
        while self._living() and len(self._signals) == signals:
            self._ranks.wait(poll_seconds(0, 0))
            self._refresh()
            now = time.monotonic()
            if not all(self._record.history.ranks[rank].waits for rank in self._living()):
                moved = now
            if now - asked >= GRACE_SECONDS or now - moved >= BLOCKED_SECONDS:
                return

    def _refresh(self) -> None:
        exit_codes = dict(self._ranks.exit_codes)  # first: a rank is gone only once all its records are read
        for rank, seat in self._record.seating.items():
            if exit_codes.get(rank) == -signal.SIGABRT and not self._record.history.ranks[rank].gone:
                note_abort(seat.stem)
        self._record.refresh(lambda seat: Fate(None, seat.rank in exit_codes, exit_codes.get(seat.rank)))
        for rank, code in exit_codes.items():  # those without a ledger, too
            log = self._record.history.ranks[rank]
            log.exit_code, log.gone = code, True
            log.gap = log.gap if rank in self._record.seating else "there is no ledger"

    def _living(self) -> dict[int, int]:
        return {rank: pid for rank, pid in self._ranks.pids.items() if rank not in self._ranks.exit_codes}

    def _is_paused(self, ask_stacks: bool) -> bool:
        return pauses.is_paused(self._record.history, self._living().values(), ask_stacks)

    def _sample(self, ranks: set[int]) -> Hashable:
        pids = {rank: pid for rank, pid in self._living().items() if rank in ranks}
        stacks = inspection.take_stacks(pids, children=False)
        return tuple(tuple(threads) for threads in stacks.values())
