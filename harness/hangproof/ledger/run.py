"""All the ledgers of a run, read into one History."""

from __future__ import annotations

from hangproof.ledger.folder import RunFolder
from hangproof.ledger.reader import Reader
from hangproof.ledger.sources import SourceStore
from hangproof.model.history import History, RankLog


class RunRecord:
    def __init__(self, folder: RunFolder, world_size: int) -> None:
        self.sources = SourceStore()
        self.history = History({rank: RankLog(rank) for rank in range(world_size)}, self.sources)
        self.readers: dict[int, Reader] = {}
        self._folder = folder

    @property
    def stems(self) -> dict[int, str]:
        return {rank: reader.stem for rank, reader in self.readers.items()}

    def refresh(self) -> None:
        if len(self.readers) < len(self.history.ranks):
            self._discover()
        for rank, reader in self.readers.items():
            reader.read_into(self.history, self.history.ranks[rank])
            while reader.user_files:
                self.sources.snapshot(reader.user_files.pop())

    def _discover(self) -> None:
        for stem in set(self._folder.ledger_stems()) - set(self.stems.values()):
            reader = Reader(stem)
            reader.read_definitions()
            if reader.process.get("rank") in self.history.ranks:
                self.readers[reader.process["rank"]] = reader
