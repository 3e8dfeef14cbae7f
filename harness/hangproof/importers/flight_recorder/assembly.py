"""Put the ranks' dumps together as one History."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from hangproof.importers.flight_recorder import counters
from hangproof.importers.flight_recorder.dump import Dump
from hangproof.importers.flight_recorder.entry import Entry, Kind
from hangproof.importers.flight_recorder.files import Found
from hangproof.importers.flight_recorder.waits import infer_waits, wait_in
from hangproof.judge.dump_waits import Progress
from hangproof.model import notes
from hangproof.model.history import Call, History, RankLog, State
from hangproof.model.operations import P2P_OPS, UNKNOWN, Group, Operation
from hangproof.runs.sources import SourceStore


class Dumps(NamedTuple):
    history: History
    notes: list[notes.Note]
    progress: Progress


_Key = tuple[str, str, tuple[int, ...]]  # name, backend, and the members if the dump has them


def assemble(found: Found) -> Dumps:
    dumps = dict(sorted(found.dumps.items()))
    ranks = {rank: RankLog(rank, absent=rank not in dumps) for rank in range(found.world_size)}
    history = History(ranks, sources := SourceStore(foreign=True))
    entries = _latest_attempt(dumps)
    for rank, dump in dumps.items():
        ranks[rank].wrapped = bool(dump.lost or dump.unread or dump.omits_finished)
    kinds = {rank: {id(entry.kind): entry.kind for entry in own} for rank, own in entries.items()}
    groups = _groups(dumps, kinds, found.world_size)
    wrapped = {rank for rank, log in ranks.items() if log.wrapped}
    numbers = _numbering(entries, wrapped)
    timeouts: dict[Call, float] = {}
    started: set[Call] = set()
    shared: dict[Operation, Operation] = {}  # calls that are alike are compared by identity first
    for rank, own in entries.items():
        log = ranks[rank]
        log.collectives = dumps[rank].lost + dumps[rank].unread
        log.used = {kind.backend for kind in kinds[rank].values()}
        log.formed = set(log.used)
        operations = {key: _operation(kind, groups[rank]) for key, kind in kinds[rank].items()}
        operations = {key: shared.setdefault(each, each) for key, each in operations.items()}
        adders = {key: history.adder(rank, operation) for key, operation in operations.items()}
        for (kind, record, _, _, is_open, has_started, time), seq in zip(own, numbers[rank], strict=True):
            state = State.ACCEPTED if is_open else State.DONE
            operation = operations[id(kind)]
            call = Call(
                rank, operation, seq, kind.elements, kind.site, kind.thread, time, state=state, number=record
            )
            adders[id(kind)](call)
            timeouts[call] = kind.timeout
            if is_open and not log.waits:
                wait_in(history, call, kind.timeout)
            if is_open and has_started:
                started.add(call)
    _credit_lost_calls(history, counters.enqueued(dumps, entries, groups))
    sites = {id(kind.site): kind.site for own in kinds.values() for kind in own.values()}
    sources.read_files(file for site in sites.values() for file in site.files)
    several = any(len(_attempts(dump)) > 1 for dump in dumps.values())
    has_p2p = any(operation.op in P2P_OPS for operation in shared)
    listed = {id(members): members for dump in dumps.values() for members in dump.members.values()}
    progress = Progress(
        is_aligned=not (wrapped and (several or has_p2p)),
        passed_without_peers=infer_waits(history, timeouts),
        last_omitted={rank: dump.last_omitted for rank, dump in dumps.items()},
        started=started,
        marks_late=not all(kind.is_self_recorded for own in kinds.values() for kind in own.values()),
        groups={*listed.values(), *(group.members for group in history.paired)},
    )
    return Dumps(history, [*map(notes.Unreadable, found.problems), *_notes(dumps)], progress)


def _attempts(dump: Dump) -> set[int]:
    return {entry.kind.creation for entry in dump.entries if entry.kind.is_default}


def _latest_attempt(dumps: dict[int, Dump]) -> dict[int, list[Entry]]:
    """Group names start again with each init_process_group, and a rank may not have used the latest yet."""
    starts = {rank: _attempts(dump) for rank, dump in dumps.items()}
    whole = not any(dump.lost or dump.unread or dump.omits_finished for dump in dumps.values())
    most = max(map(len, starts.values()))
    kept = {}
    for rank, dump in dumps.items():
        behind = whole and 0 < len(starts[rank]) < most
        latest = max(starts[rank], default=0)
        kept[rank] = [] if behind else [entry for entry in dump.entries if entry.kind.creation >= latest]
    return kept


def _groups(
    dumps: dict[int, Dump], kinds: dict[int, dict[int, Kind]], world_size: int
) -> dict[int, dict[tuple[str, str], Group]]:
    """Each rank's groups. Where no members are listed, they are the ranks that made a call on it."""
    callers: dict[_Key, list[int]] = {}
    everyone = tuple(range(world_size))
    for rank, own in kinds.items():
        used = {(kind.group, kind.backend): kind.is_default for kind in own.values()}
        for (name, backend), is_default in used.items():
            listed = everyone if is_default else dumps[rank].members.get(name, ())
            callers.setdefault((name, backend, listed if rank in listed else ()), []).append(rank)
    groups: dict[int, dict[tuple[str, str], Group]] = {rank: {} for rank in kinds}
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
        for kind, sequence in ((e.kind, e.sequence) for e in own if e.kind.op not in P2P_OPS):
            sequences.setdefault((kind.group, kind.backend), {}).setdefault(rank, []).append(sequence)
    counts: dict[tuple[int, str, str], Iterator[int]] = {}
    for (name, backend), ranks in sequences.items():
        common = max((numbers[0] for rank, numbers in ranks.items() if rank in wrapped), default=0)
        for rank, numbers in ranks.items():
            at = min(bisect.bisect_left(numbers, common), len(numbers) - 1)
            counts[rank, name, backend] = itertools.count(max(numbers[at] - 1 - at, 0) if common else 0)
    return {
        rank: [0 if e.kind.op in P2P_OPS else next(counts[rank, e.kind.group, e.kind.backend]) for e in own]
        for rank, own in entries.items()
    }


def _operation(kind: Kind, groups: dict[tuple[str, str], Group]) -> Operation:
    group = groups[kind.group, kind.backend]
    peer = group.members[kind.peer] if 0 <= kind.peer < len(group.members) else UNKNOWN
    return Operation(kind.op, group, kind.dtype, kind.itemsize, "", peer)


def _credit_lost_calls(history: History, counted: dict[Group, dict[int, int]]) -> None:
    """Say how far a rank has got on a group of which its dump has no call left.

    Without a counter, it is taken to have made the calls that any peer has finished.
    """
    for group, next_seq in history.next_seq.items():
        silent = [
            rank for rank in history.present(group) if rank not in next_seq and history.ranks[rank].wrapped
        ]
        if not silent:
            continue
        finished: dict[int, int] = {}
        for seq, calls in sorted(history.paired[group].items()):
            for rank, call in calls.items():
                finished[rank] = seq + 1 if call.state == State.DONE else finished.get(rank, seq)
        known, most = counted.get(group, {}), max(finished.values(), default=0)
        next_seq.update({rank: known.get(rank, most) for rank in silent})


def _notes(dumps: dict[int, Dump]) -> Iterator[notes.Note]:
    if any(dump.omits_finished for dump in dumps.values()):
        yield notes.DumpLimit("only unfinished")
    if wrapped := {rank: dump.lost for rank, dump in dumps.items() if dump.lost and not dump.omits_finished}:
        yield notes.DumpsWrapped(tuple(wrapped), max(wrapped.values()))
    if cut := [dump for dump in dumps.values() if dump.unread]:
        yield notes.DumpsReadInPart(min(len(dump.entries) for dump in cut))
    if newer := next((dump.newer_version for dump in dumps.values() if dump.newer_version), None):
        yield notes.DumpsAreNewer(newer)
    if bare := [rank for rank, dump in dumps.items() if dump.entries and not dump.has_frames]:
        yield notes.DumpsLackStacks(tuple(bare))
