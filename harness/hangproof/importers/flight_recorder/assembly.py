"""Put the ranks' dumps together as one History."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hangproof.importers.flight_recorder.dump import Dump, Entry
from hangproof.importers.flight_recorder.files import Found
from hangproof.importers.flight_recorder.waits import infer_waits, wait_in
from hangproof.model import notes
from hangproof.model.history import Call, History, RankLog, State
from hangproof.model.operations import P2P_OPS, UNKNOWN, Group, Operation
from hangproof.runs.sources import SourceStore

_BATCH = "coalesced"  # NCCL ends a batch of calls with an entry of this name


class Dumps(NamedTuple):
    history: History
    notes: list[notes.Note]
    is_aligned: bool  # whether the calls that share a sequence number are sure to have been paired
    passed_without_peers: list[Call]  # calls that ended, although a peer's dump lacks them


_Key = tuple[str, str, tuple[int, ...]]  # name, backend, and the members if the dump has them


def assemble(found: Found) -> Dumps:
    dumps = dict(sorted(found.dumps.items()))
    ranks = {rank: RankLog(rank, absent=rank not in dumps) for rank in range(found.world_size)}
    history = History(ranks, sources := SourceStore(foreign=True))
    entries = _latest_attempt(dumps)
    for rank, dump in dumps.items():
        ranks[rank].wrapped = bool(dump.lost or dump.unread)
    groups = _groups(dumps, entries, found.world_size)
    wrapped = {rank for rank, log in ranks.items() if log.wrapped}
    numbers = _numbering(entries, wrapped)
    timeouts: dict[Call, float] = {}
    for rank, own in entries.items():
        log = ranks[rank]
        log.collectives = dumps[rank].lost + dumps[rank].unread
        for entry, seq in zip(own, numbers[rank], strict=True):
            call = _call(rank, entry, groups[rank][entry.group, entry.backend], seq)
            history.add(call)
            log.formed.add(entry.backend)
            log.used.add(entry.backend)
            timeouts[call] = entry.timeout
            if entry.is_open and not log.waits:
                wait_in(history, call, entry.timeout)
    _credit_lost_calls(history)
    sources.read_files(
        file for site in {id(c.site): c.site for c in timeouts}.values() for file in site.files
    )
    several = any(len(_attempts(dump)) > 1 for dump in dumps.values())
    has_p2p = any(entry.op in P2P_OPS for own in entries.values() for entry in own)
    problems: list[notes.Note] = [*map(notes.Unreadable, found.problems), *_notes(dumps)]
    return Dumps(history, problems, not (wrapped and (several or has_p2p)), infer_waits(history, timeouts))


def _attempts(dump: Dump) -> set[int]:
    return {entry.creation for entry in dump.entries if entry.is_default}


def _latest_attempt(dumps: dict[int, Dump]) -> dict[int, list[Entry]]:
    """Group names start again with each init_process_group, and a rank may not have used the latest yet."""
    starts = {rank: _attempts(dump) for rank, dump in dumps.items()}
    whole = not any(dump.lost or dump.unread for dump in dumps.values())
    most = max(map(len, starts.values()))
    kept = {}
    for rank, dump in dumps.items():
        behind = whole and 0 < len(starts[rank]) < most
        latest = max(starts[rank], default=0)
        kept[rank] = [] if behind else _without_batches(e for e in dump.entries if e.creation >= latest)
    return kept


def _without_batches(entries: Iterable[Entry]) -> list[Entry]:
    """The parts of a batch share one number, and only its last entry says whether it ended."""
    kept: list[Entry] = []
    for entry in entries:
        last = kept[-1] if kept and kept[-1].creation == entry.creation else None
        if entry.op == _BATCH and last and last.op in P2P_OPS:
            at = len(kept) - 1
            while not entry.is_open and at >= 0 and _is_open_p2p(kept[at], entry.creation):
                kept[at], at = kept[at]._replace(is_open=False), at - 1
        elif last and last.sequence == entry.sequence and P2P_OPS.isdisjoint((last.op, entry.op)):
            op = last.op if entry.op == _BATCH else entry.op
            kept[-1] = entry._replace(op=op, dtype="", itemsize=0, elements=UNKNOWN)
        elif entry.op != _BATCH:
            kept.append(entry)
    return kept


def _is_open_p2p(entry: Entry, creation: int) -> bool:
    return entry.op in P2P_OPS and entry.is_open and entry.creation == creation


def _groups(
    dumps: dict[int, Dump], entries: dict[int, list[Entry]], world_size: int
) -> dict[int, dict[tuple[str, str], Group]]:
    """Each rank's groups. Where no members are listed, they are the ranks that made a call on it."""
    callers: dict[_Key, list[int]] = {}
    everyone = tuple(range(world_size))
    for rank, own in entries.items():
        kinds = {(entry.group, entry.backend): entry.is_default for entry in own}
        for (name, backend), is_default in kinds.items():
            listed = everyone if is_default else dumps[rank].members.get(name, ())
            callers.setdefault((name, backend, listed if rank in listed else ()), []).append(rank)
    groups: dict[int, dict[tuple[str, str], Group]] = {rank: {} for rank in entries}
    for (name, backend, listed), ranks in callers.items():
        group = Group(name, tuple(listed or ranks), 1, backend)
        for rank in ranks:
            groups[rank][name, backend] = group
    return groups


def _numbering(entries: dict[int, list[Entry]], wrapped: set[int]) -> dict[int, list[int]]:
    """Calls are paired by their order, as sequence numbers have gaps.

    Where a record has wrapped, they give a call that all ranks have, from which to count both ways.
    """
    sequences: dict[tuple[str, str], dict[int, list[int]]] = {}
    for rank, own in entries.items():
        for entry in (entry for entry in own if entry.op not in P2P_OPS):
            sequences.setdefault((entry.group, entry.backend), {}).setdefault(rank, []).append(entry.sequence)
    counters: dict[tuple[int, str, str], Iterator[int]] = {}
    for (name, backend), ranks in sequences.items():
        common = max((numbers[0] for rank, numbers in ranks.items() if rank in wrapped), default=0)
        for rank, numbers in ranks.items():
            at = min(bisect.bisect_left(numbers, common), len(numbers) - 1)
            counters[rank, name, backend] = itertools.count(max(numbers[at] - 1 - at, 0) if common else 0)
    return {
        rank: [0 if e.op in P2P_OPS else next(counters[rank, e.group, e.backend]) for e in own]
        for rank, own in entries.items()
    }


def _call(rank: int, entry: Entry, group: Group, seq: int) -> Call:
    peer = group.members[entry.peer] if 0 <= entry.peer < len(group.members) else UNKNOWN
    operation = Operation(entry.op, group, entry.dtype, entry.itemsize, "", peer)
    state = State.ACCEPTED if entry.is_open else State.DONE
    return Call(rank, operation, seq, entry.elements, entry.site, time=entry.time, state=state)


def _credit_lost_calls(history: History) -> None:
    """A rank whose calls on a group have all been overwritten did make those that its peers finished."""
    for group, next_seq in history.next_seq.items():
        silent = [
            rank for rank in history.present(group) if rank not in next_seq and history.ranks[rank].wrapped
        ]
        done = (
            i + 1
            for i, calls in history.paired[group].items()
            for c in calls.values()
            if c.state == State.DONE
        )
        if silent:
            next_seq.update(dict.fromkeys(silent, max(done, default=0)))


def _notes(dumps: dict[int, Dump]) -> Iterator[notes.Note]:
    if wrapped := {rank: dump.lost for rank, dump in dumps.items() if dump.lost}:
        yield notes.DumpsWrapped(tuple(wrapped), max(wrapped.values()))
    if cut := [dump for dump in dumps.values() if dump.unread]:
        yield notes.DumpsReadInPart(len(cut[0].entries))
    if newer := next((dump.newer_version for dump in dumps.values() if dump.newer_version), None):
        yield notes.DumpsAreNewer(newer)
    if bare := [rank for rank, dump in dumps.items() if dump.entries and not dump.has_frames]:
        yield notes.DumpsLackStacks(tuple(bare))
