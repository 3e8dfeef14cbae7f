"""The other nodes of a job, as far as a shared folder shows them. There is no coordinator."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from hangproof.ledger import exits, records
from hangproof.model.errors import HangproofError
from hangproof.runs.folder import RunFolder
from hangproof.runs.identity import Seat
from hangproof.runs.index import Census
from hangproof.runs.node import NodeState

SILENT_SECONDS = 15.0  # NFS may cache a file's attributes for several
_LOOPBACK = ("127.", "localhost:", "[::1]")


def job_names(seats: Iterable[Seat]) -> list[str]:
    """The names that the store gave, and the addresses, for ranks that hang before they reach it."""
    names = set()
    for seat in seats:
        if seat.job:
            names.add(seat.job)
        if seat.address and seat.world_size:
            here = exits.host() if seat.address.startswith(_LOOPBACK) else ""
            names.add(f"@{here}{seat.address}/{seat.world_size}")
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
    def __init__(self, folder: RunFolder, census: Census) -> None:
        self._folder, self._census = folder, census
        self._linked: dict[str, RunFolder] = {}
        self._heard: dict[str, tuple[int, float]] = {}  # each folder's beats, and when we saw them change
        self._strangers = {str(other.path) for other in folder.siblings() if _has_ended(other)}

    @property
    def states(self) -> dict[str, NodeState]:
        return {name: self._census.nodes[name] for name in self._linked}

    def listening(self, now: float) -> list[NodeState]:
        return [
            state for name, state in self.states.items() if not state.ending and not self.is_silent(name, now)
        ]

    def is_silent(self, name: str, now: float) -> bool:
        return not self._census.nodes[name].ending and now - self._heard[name][1] > SILENT_SECONDS

    def refresh(self, own: NodeState, searching: bool, now: float) -> None:
        for other in self._folder.siblings() if searching else list(self._linked.values()):
            name = str(other.path)
            if name in self._strangers or (state := _load(other)) is None:
                continue
            first = name not in self._heard
            beating = not first and self._heard[name][0] != state.beats
            if first or beating:
                self._heard[name] = (state.beats, now)
            if name in self._linked or _belongs(own, state, beating):
                self._linked[name], self._census.nodes[name] = other, state
                self._census.discover(other, lambda seat: self._census.stored_fate(seat).gone)
            elif state.ending and own.tokens:
                self._strangers.add(name)


def _belongs(own: NodeState, other: NodeState, beating: bool) -> bool:
    if own.tokens and other.tokens:
        return bool(own.tokens & other.tokens)
    return beating and not set(own.jobs).isdisjoint(other.jobs)  # an earlier run had the same address


def _has_ended(folder: RunFolder) -> bool:
    state = _load(folder)
    return state is not None and state.ending is not None


def _load(folder: RunFolder) -> NodeState | None:
    try:
        return NodeState.load(folder)
    except HangproofError:  # on NFS a file that has just been replaced can be stale
        return None
