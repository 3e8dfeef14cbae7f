"""Every attempt in the run folders of one job, as they grow."""

from __future__ import annotations

import os
from collections.abc import Callable

from hangproof.runs import identity
from hangproof.runs.attempt import Attempt
from hangproof.runs.folder import RunFolder
from hangproof.runs.identity import Seat
from hangproof.runs.node import Fate, NodeState
from hangproof.runs.source_saver import Checkpoint
from hangproof.runs.sources import SourceStore


class Census:
    def __init__(self, foreign: bool = False) -> None:
        self.sources = SourceStore(foreign=foreign)
        self.checkpoint: Checkpoint | None = None  # set by a supervisor, for its own folder
        self.nodes: dict[str, NodeState] = {}  # by folder
        self.seats: dict[str, Seat] = {}  # by stem
        self.attempts: list[Attempt] = []
        self.unreadable: set[str] = set()  # ledgers without a header, as a full disk leaves them
        self._settled: set[str] = set()  # ledgers whose seats cannot change any more

    def discover(self, folder: RunFolder, is_gone: Callable[[Seat], bool]) -> None:
        changed = False
        for stem in folder.ledger_stems():
            if stem not in self._settled:
                known = self.seats.get(stem)
                was_gone = known is not None and is_gone(known)
                self.unreadable.add(stem)
                if seat := identity.read_seat(stem, str(folder.path)):
                    self.unreadable.remove(stem)
                    changed |= seat != known
                    self.seats[stem] = seat
                    if was_gone or seat.stage == "joined":
                        self._settled.add(stem)
        if changed:
            self._regroup()
        if self.checkpoint:
            self.checkpoint.update(reader for attempt in self.attempts for reader in attempt.readers.values())

    def stored_fate(self, seat: Seat) -> Fate:
        """As its own supervisor last told it."""
        node = self.nodes[seat.folder]
        return node.fates.get(os.path.basename(seat.stem), Fate(records=0))

    def forget(self, attempt: Attempt) -> None:
        self.attempts.remove(attempt)
        for seat in attempt.seating.values():
            self._settled.add(seat.stem)
            self.seats.pop(seat.stem, None)

    def _regroup(self) -> None:
        before, self.attempts = self.attempts, []
        for seating in identity.attempts(self.seats.values()):
            same = (attempt for attempt in before if attempt.can_become(seating))
            self.attempts.append(next(same, None) or Attempt(identity.size_of(seating), self.sources))
            self.attempts[-1].seat(seating)
