"""Watch a job until there is something to say, then stop it."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from collections.abc import Hashable, Sequence

from hangproof.judge.referee import Referee
from hangproof.launch import inspection
from hangproof.launch.clocks import ProofClock, StallClock
from hangproof.launch.ranks import Ranks
from hangproof.ledger.run import RunRecord
from hangproof.model.diagnosis import Ending
from hangproof.model.job import Limits

_POLL_SECONDS = 0.02
_SLOW_POLL_SECONDS = 0.05
_YOUNG_SECONDS = 10.0
GRACE_SECONDS = 5.0  # for signal handlers, such as one that saves a checkpoint
_BLOCKED_SECONDS = 0.5


class Supervisor:
    def __init__(self, ranks: Ranks, record: RunRecord, signals: Sequence[int]) -> None:
        self.referee = Referee(record.history)
        self._ranks, self._record, self._signals = ranks, record, signals

    def watch(self, limits: Limits) -> Ending:
        history, activity = self._record.history, inspection.Activity()
        proof = ProofClock()
        stall = StallClock(limits.stall, lambda now: activity.busy_ranks(self._living(), now), self._sample)
        started = now = time.monotonic()
        while not self._signals:
            self._ranks.wait(_POLL_SECONDS if now - started < _YOUNG_SECONDS else _SLOW_POLL_SECONDS)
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
            if limits.timeout is not None and now - started >= limits.timeout:
                return Ending("timeout", limits.timeout)
        return Ending("signal", signal=self._signals[0])

    def take_stacks(self, ending: Ending) -> None:
        stems = self._record.stems
        taken = inspection.take_stacks(self._living(), stems, children=ending.reason != "proof")
        for rank, log in self._record.history.ranks.items():
            died = (log.exit_code or 0) < 0 and rank in stems
            log.stacks = inspection.last_words(stems[rank]) if died else taken.get(rank, [])
            if log.gone and rank not in stems:
                log.gap = "it wrote no ledger"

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
            self._ranks.wait(_POLL_SECONDS)
            self._refresh()
            now = time.monotonic()
            if not all(self._record.history.ranks[rank].waits for rank in self._living()):
                moved = now
            if now - asked >= GRACE_SECONDS or now - moved >= _BLOCKED_SECONDS:
                return

    def _refresh(self) -> None:
        exit_codes = dict(self._ranks.exit_codes)  # first: a rank is gone only once all its records are read
        self._record.refresh()
        for rank, code in exit_codes.items():
            log = self._record.history.ranks[rank]
            log.exit_code, log.gone = code, True

    def _living(self) -> dict[int, int]:
        return {rank: pid for rank, pid in self._ranks.pids.items() if rank not in self._ranks.exit_codes}

    def _sample(self, ranks: set[int]) -> Hashable:
        pids = {rank: pid for rank, pid in self._living().items() if rank in ranks}
        stacks = inspection.take_stacks(pids, self._record.stems, children=False)
        return tuple(tuple(threads) for threads in stacks.values())
