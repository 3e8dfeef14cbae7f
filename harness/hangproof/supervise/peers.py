"""The other nodes of a job, as far as a shared folder shows them. There is no coordinator."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from hangproof.ledger import exits, records
from hangproof.runs.folder import RunFolder
from hangproof.runs.identity import RankIdentity
from hangproof.runs.index import LedgerIndex
from hangproof.runs.node import NodeState

_SILENT_SECONDS = 15.0  # NFS may cache a file's attributes for several
_LOOPBACK = ("127.", "localhost:", "[::1]")


def job_names(ranks: Iterable[RankIdentity]) -> list[str]:
    """The names that the store gave, and the addresses, for ranks that hang before they reach it."""
    names = set()
    for rank in ranks:
        if rank.job:
            names.add(rank.job)
        if rank.address and rank.world_size:
            here = exits.host() if rank.address.startswith(_LOOPBACK) else ""
            names.add(f"@{here}{rank.address}/{rank.world_size}")
    return sorted(names)


def flush(stems: Iterable[str]) -> None:
    """Another machine sees nothing of a mapped file until it has been written back."""
    for path in (stem + suffix for stem in stems for suffix in (records.DEFINITIONS, records.RECORDS)):
        with contextlib.suppress(OSError):
            fd = os.open(path, os.O_WRONLY)
            try:
                os.fdatasync(fd)
            finally:
                os.close(fd)


class Peers:
    def __init__(self, folder: RunFolder, index: LedgerIndex, may_have_any: bool) -> None:
        self._folder, self._index = folder, index
        self._linked: dict[str, RunFolder] = {}
        self._heard: dict[str, tuple[int, float]] = {}  # each folder's heartbeat, and when we saw it change
        earlier = folder.siblings() if may_have_any else []
        self._other_jobs = {str(other.path) for other in earlier if _has_ended(other)}

    @property
    def states(self) -> dict[str, NodeState]:
        return {name: self._index.nodes[name] for name in self._linked}

    def listening(self, now: float) -> list[NodeState]:
        """The nodes whose supervisors are still at work."""
        silent = self.silent(now)
        return [state for name, state in self.states.items() if not state.ending and name not in silent]

    def silent(self, now: float) -> list[str]:
        """The folders of the nodes that have stopped writing, without an ending."""
        unended = (name for name, state in self.states.items() if not state.ending)
        return [name for name in unended if now - self._heard[name][1] > _SILENT_SECONDS]

    def unheard_since(self, time: float, now: float) -> bool:
        """Whether a node has not written since then, and does not count as silent yet."""
        unended = (name for name, state in self.states.items() if not state.ending)
        return any(now - _SILENT_SECONDS <= self._heard[name][1] <= time for name in unended)

    def refresh(self, own: NodeState, searching: bool, now: float) -> None:
        """Read the known nodes again, and if `searching`, look for more."""
        for other in self._folder.siblings() if searching else list(self._linked.values()):
            name = str(other.path)
            if name in self._other_jobs or (state := NodeState.load_if_readable(other)) is None:
                continue
            first = name not in self._heard
            beating = not first and self._heard[name][0] != state.heartbeat
            if first or beating:
                self._heard[name] = (state.heartbeat, now)
            if name in self._linked or _belongs(own, state, beating):
                self._linked[name], self._index.nodes[name] = other, state
                self._index.discover(other, lambda rank: self._index.stored_status(rank).gone)
            elif state.ending and own.store_names:
                self._other_jobs.add(name)


def _belongs(own: NodeState, other: NodeState, beating: bool) -> bool:
    if own.store_names and other.store_names:
        return bool(own.store_names & other.store_names)
    return beating and not set(own.jobs).isdisjoint(other.jobs)  # an earlier run had the same address


def _has_ended(folder: RunFolder) -> bool:
    state = NodeState.load_if_readable(folder)
    return state is not None and state.ending is not None
