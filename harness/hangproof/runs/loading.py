"""Open stored run folders as far as they can be, and note what is wrong with them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from hangproof.judge.diagnose import ledger_gaps
from hangproof.judge.proofs import matching
from hangproof.ledger import plain_files, records
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.history import History, RankLog
from hangproof.model.notes import EarlierVerdict, Note, Unreadable
from hangproof.runs import metadata
from hangproof.runs.attempt import Attempt
from hangproof.runs.folder import REPORT, RUN, SOURCES, RunFolder
from hangproof.runs.identity import RankIdentity
from hangproof.runs.index import LedgerIndex
from hangproof.runs.metadata import RunMetadata
from hangproof.runs.node import NODE, NodeState, ProcessStatus

_MOST_DAMAGED = 5  # ledgers to name


class StoredRun(NamedTuple):
    ledgers: LedgerIndex
    attempts: list[Attempt]  # those that count, read to their end
    metadata: RunMetadata
    notes: list[Note]


def load(folders: Sequence[RunFolder]) -> StoredRun:
    """Read the folders of one job's nodes."""
    index, notes = LedgerIndex(foreign=True), list[Note]()
    described = [open_node(index, folder, notes) for folder in folders]
    _check_one_job(index)

    def status_of(identity: RankIdentity) -> ProcessStatus:
        stored = index.stored_status(identity)
        return stored if index.nodes[identity.folder].ending else stored._replace(records=None, signals=None)

    # A supervisor that ended has listed every ledger that counts. Others came later, or were let go.
    listed = [a for a in index.attempts if any(status_of(m).records != 0 for m in a.members.values())]
    attempts = listed or index.attempts[-1:]
    for attempt in attempts:
        try:
            attempt.read_once(status_of)
        except OverflowError:
            raise HangproofError(
                f"a ledger in {next(iter(attempt.members.values())).folder} is damaged"
            ) from None
        for rank, reader in attempt.readers.items():
            if reader.position < (status_of(attempt.members[rank]).records or 0):
                log = attempt.history.ranks[rank]
                log.gap = log.gap or "the ledger is cut short"
        notes += _drop_damaged_ranks(attempt.history)

    names = {identity.name for identity in index.identities.values()}
    lacks_ledgers = any(not names.issuperset(node.statuses) for node in index.nodes.values())
    if notes or lacks_ledgers or (attempts and not attempts[-1].history.is_complete):
        notes += _earlier_verdict(folders[0])
    fullest = max(described, key=lambda found: (len(found.faults), found.backend or ""))
    return StoredRun(index, attempts, fullest, notes)


def read_histories(run_dir: Path) -> list[History]:
    """The calls of each attempt in a run folder of our own, oldest first."""
    index = LedgerIndex()
    index.discover(RunFolder(run_dir), lambda _: True)
    for attempt in index.attempts:
        attempt.read(lambda _: ProcessStatus())
    return [attempt.history for attempt in index.attempts]


def open_node(index: LedgerIndex, folder: RunFolder, notes: list[Note]) -> RunMetadata:
    """Add one folder to the index, and what is wrong with it to the notes."""
    _check_format(folder)
    described, state = RunMetadata(), NodeState()
    try:
        described = metadata.read(folder)
    except HangproofError as error:
        notes.append(Unreadable(str(error)))
    try:
        state = NodeState.load(folder) or state
    except HangproofError as error:
        notes.append(Unreadable(str(error), hides_ending=True))
    index.nodes[str(folder.path)] = state
    saved = _json_in(folder.path / SOURCES) if os.path.isfile(folder.path / SOURCES) else []
    for sources in (saved, state.sources):
        try:
            index.sources.add(sources)
        except (KeyError, TypeError, ValueError, OverflowError):
            notes.append(Unreadable(f"the source lines in {folder.path} are damaged"))
    index.discover(folder, lambda _: True)
    unreadable = sorted(stem for stem in index.unreadable if Path(stem).parent == folder.ledgers)
    notes += [Unreadable(f"{stem}{records.DEFINITIONS} is damaged") for stem in unreadable[:_MOST_DAMAGED]]
    return described


def _drop_damaged_ranks(history: History) -> Sequence[Note]:
    """Where the whole ledgers prove a mismatch among themselves, treat the others as missing."""
    damaged = {rank for rank, log in history.ranks.items() if log.gap}
    found = matching.mismatches(history) if damaged else []
    if not found or any(not damaged.isdisjoint((m.one.rank, m.other.rank)) for m in found):
        return []
    notes = ledger_gaps(history)
    for rank in damaged:
        history.ranks[rank] = RankLog(rank, absent=True)
        for calls in (calls for paired in history.paired.values() for calls in paired.values()):
            calls.pop(rank, None)
    return notes


def _earlier_verdict(folder: RunFolder) -> list[EarlierVerdict]:
    with contextlib.suppress(KeyError, TypeError):
        report = _json_in(folder.path / REPORT)
        return [EarlierVerdict(str(report["outcome"]), str(report["summary"]))]
    return []


def _check_format(folder: RunFolder) -> None:
    """Refuse a newer format: its ledgers could be misread, and a correct job be blamed."""
    for path in (folder.path / RUN, folder.path / NODE):
        content = _json_in(path)
        stored = content.get("format") if isinstance(content, dict) else None
        if type(stored) is int and stored > records.FORMAT:
            message = f"{path} has format {stored}; this hangproof reads {records.FORMAT}, so upgrade it"
            for outcome, summary in _earlier_verdict(folder):
                message += f"; when it ran, the verdict was {outcome}: {summary}"[:1000]
            raise HangproofError(message)


def _check_one_job(index: LedgerIndex) -> None:
    shared = [{member.folder for member in attempt.members.values()} for attempt in index.attempts]
    recorded = [name for name in index.nodes if any(name in folders for folders in shared)]
    for name in recorded:
        if len(recorded) > 1 and not any(name in folders and len(folders) > 1 for folders in shared):
            other = next(other for other in recorded if other != name)
            raise UsageError(f"{name} and {other} are not nodes of one job; explain them one at a time")


def _json_in(path: Path) -> Any:
    try:
        return plain_files.read_json(path)
    except (OSError, ValueError, RecursionError):
        return None
