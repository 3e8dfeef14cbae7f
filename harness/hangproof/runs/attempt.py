"""The ledgers of one attempt, read into one History."""

from __future__ import annotations

import os
from collections.abc import Callable

from hangproof.ledger.reader import Reader
from hangproof.model.history import History, RankLog
from hangproof.runs import identity
from hangproof.runs.folder import RunFolder
from hangproof.runs.identity import Seat, Seating
from hangproof.runs.node import Fate
from hangproof.runs.source_saver import Checkpoint
from hangproof.runs.sources import SourceStore


class Attempt:
    def __init__(self, world_size: int, sources: SourceStore) -> None:
        self.sources = sources
        self.history = History({rank: RankLog(rank, absent=True) for rank in range(world_size)}, sources)
        self.readers: dict[int, Reader] = {}
        self.seating: Seating = {}

    def can_become(self, seating: Seating) -> bool:
        same = all(rank in seating and seating[rank].stem == seat.stem for rank, seat in self.seating.items())
        return same and identity.size_of(seating) == len(self.history.ranks)

    def seat(self, seating: Seating) -> None:
        self.seating = seating
        for rank in seating.keys() - self.readers.keys():
            self.readers[rank] = Reader(seating[rank].stem)
        # Launchers number the ranks node by node. That holds here if it does for the ranks that we have.
        per_node = max((seat.per_node or 0 for seat in seating.values()), default=0)
        regular = 0 < per_node < len(self.history.ranks) and all(
            seat.node == rank // per_node for rank, seat in seating.items()
        )
        for rank, log in self.history.ranks.items():
            log.node = rank // per_node if regular else None

    def read(self, fate_of: Callable[[Seat], Fate]) -> None:
        for rank, reader in self.readers.items():
            seat, log = self.seating[rank], self.history.ranks[rank]
            fate = fate_of(seat)  # first: a rank is gone only once all its records are read
            if fate.gone != log.gone or (not fate.gone and fate.records != reader.position):
                reader.read_into(self.history, log, fate.records)
            while reader.user_files:
                self.sources.snapshot(reader.user_files.pop())
            if reader.process.get("left") and fate.records is None:
                fate = Fate(gone=True, exit_code=0)
                reader.read_into(self.history, log)
            log.gone = fate.gone and reader.position >= (fate.records or 0)
            log.exit_code = fate.exit_code if log.gone else None
            log.stopped_at, log.stacks, log.gap = fate.stopped_at, list(fate.stacks), fate.gap or log.gap
            log.signals = log.signals if fate.signals is None else fate.signals
            # Another program with the same rank variables may yet come.
            log.absent = seat.stage == "expected" and not seat.only and log.gone and not log.died

    def fates(self, folder: RunFolder) -> dict[str, Fate]:
        """Those of one supervisor's ranks, as far as they have been read."""
        logs = {
            rank: self.history.ranks[rank]
            for rank, seat in self.seating.items()
            if seat.folder == str(folder.path)
        }
        return {
            os.path.basename(self.readers[rank].stem): Fate(
                self.readers[rank].position,
                log.gone,
                log.exit_code,
                log.stopped_at,
                tuple(log.stacks),
                log.gap,
                log.signals,
            )
            for rank, log in logs.items()
        }


class RunRecord(Attempt):
    """The one attempt of a job that hangproof launched, so that it knows the ranks."""

    def __init__(self, folder: RunFolder, world_size: int) -> None:
        super().__init__(world_size, SourceStore())
        self._folder, self._checkpoint = folder, Checkpoint(folder, self.sources)
        for log in self.history.ranks.values():
            log.absent = False

    def refresh(self, fate_of: Callable[[Seat], Fate] = lambda _: Fate()) -> None:
        if len(self.readers) < len(self.history.ranks):
            seats = (identity.read_seat(stem, str(self._folder.path)) for stem in self._folder.ledger_stems())
            self.seat({seat.rank: seat for seat in seats if seat and seat.rank in self.history.ranks})
        self.read(fate_of)
        self._checkpoint.update(self.readers.values())
