"""The ledgers of one attempt, read into one History."""

from __future__ import annotations

from collections.abc import Callable, Container

from hangproof.ledger import output
from hangproof.ledger.reader import Reader
from hangproof.model.history import History, RankLog
from hangproof.model.packed_history import OutOfOrder, PackedCalls, PackedHistory
from hangproof.runs.identity import Members, RankIdentity, world_size_of
from hangproof.runs.node import ProcessStatus
from hangproof.runs.sources import SourceStore
from hangproof.runs.trimming import trim


class Attempt:
    def __init__(self, world_size: int, sources: SourceStore) -> None:
        self.history = History({rank: RankLog(rank, absent=True) for rank in range(world_size)}, sources)
        self.members: Members = {}
        self.readers: dict[int, Reader] = {}
        self._sources = sources

    def can_become(self, members: Members) -> bool:
        """Whether these are its own members, perhaps with more."""
        kept = all(rank in members and members[rank].stem == own.stem for rank, own in self.members.items())
        return kept and world_size_of(members) == len(self.history.ranks)

    def set_members(self, members: Members) -> None:
        self.members = members
        for rank in members.keys() - self.readers.keys():
            self.readers[rank] = Reader(members[rank].stem)
            if members[rank].in_notebook:
                self._sources.add_files(self.readers[rank].read_cells())
        # Launchers number the ranks node by node. That holds here if it does for the ranks that we have.
        per_node = max((member.per_node or 0 for member in members.values()), default=0)
        is_regular = 0 < per_node < len(self.history.ranks) and all(
            member.node == rank // per_node for rank, member in members.items()
        )
        for rank, log in self.history.ranks.items():
            log.node = rank // per_node if is_regular else None

    def read(self, status_of: Callable[[RankIdentity], ProcessStatus]) -> None:
        """Bring the history up to date with the ledgers, and with what is known of their processes."""
        for rank, reader in self.readers.items():
            member, log = self.members[rank], self.history.ranks[rank]
            log.host = member.host
            status = status_of(member)  # first: a rank is gone only once all its records are read
            if status.gone != log.gone or (not status.gone and status.records != reader.position):
                reader.read_into(self.history, log, status.records)
            if reader.process.get("left") and status.records is None:  # for a new default group
                status = ProcessStatus(gone=True, exit_code=0)
                reader.read_into(self.history, log)
            self._sources.read_files(reader.new_files)
            reader.new_files.clear()
            self.set_status(
                rank, status._replace(gone=status.gone and reader.position >= (status.records or 0))
            )
            # Another program with the same rank variables may yet come.
            log.absent = member.stage == "expected" and not member.is_sole and log.gone and not log.died
        trim(self.history, {rank: reader.first_turns.values() for rank, reader in self.readers.items()})

    def read_once(self, status_of: Callable[[RankIdentity], ProcessStatus]) -> None:
        """As a first `read` that no other will follow. Most calls stay packed, which is much quicker."""
        try:
            self._begin_again(PackedHistory)
            for log in self.history.ranks.values():
                log.calls = PackedCalls()
            self.read(status_of)
        except OutOfOrder:
            self._begin_again(History)
            self.read(status_of)

    def _begin_again(self, kind: type[History]) -> None:
        logs = {rank: RankLog(rank, absent=True, node=log.node) for rank, log in self.history.ranks.items()}
        self.history = kind(logs, self._sources)
        self.readers = {rank: Reader(reader.stem) for rank, reader in self.readers.items()}

    def set_status(self, rank: int, status: ProcessStatus) -> None:
        log = self.history.ranks[rank]
        log.gone, log.exit_code = status.gone, status.exit_code if status.gone else None
        log.stopped_at, log.stacks, log.gap = status.stopped_at, list(status.stacks), status.gap or log.gap
        log.signals = log.signals if status.signals is None else status.signals
        log.thread_check, log.ended_for = status.thread_check, status.ended_for
        self._sources.read_files(frame.file for stack, _ in status.stacks for frame in stack)

    def read_paths(self) -> None:
        """Read the ranks' paths, and say where their output is. Only a verdict needs those."""
        for rank, reader in self.readers.items():
            self.history.ranks[rank].path = reader.read_path()
            self.history.ranks[rank].output_file = reader.stem + output.SUFFIX

    def mark_lost(self, folders: Container[str]) -> None:
        """Say which nodes have gone silent, by their folders."""
        for rank, member in self.members.items():
            self.history.ranks[rank].is_on_a_lost_node = member.folder in folders

    def status(self, rank: int) -> ProcessStatus:
        """That of a member, as far as its ledger has been read."""
        log, position = self.history.ranks[rank], self.readers[rank].position
        return ProcessStatus(
            position,
            log.gone,
            log.exit_code,
            log.stopped_at,
            tuple(log.stacks),
            log.gap,
            log.signals,
            log.thread_check,
            log.ended_for,
        )
