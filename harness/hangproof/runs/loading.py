"""Open a stored run folder as far as it can be, and name what is wrong with it."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hangproof.ledger import plain_files, records
from hangproof.model.errors import HangproofError
from hangproof.model.history import History, RankLog
from hangproof.runs import metadata
from hangproof.runs.attempt import Attempt
from hangproof.runs.folder import REPORT, RUN, SOURCES, RunFolder
from hangproof.runs.identity import Seat
from hangproof.runs.index import Census
from hangproof.runs.node import NODE, Fate, NodeState


def read_histories(run_dir: Path) -> list[History]:
    """The calls of each attempt in a run folder, oldest first."""
    census = Census()
    census.discover(RunFolder(run_dir), lambda _: True)
    for attempt in census.attempts:
        attempt.read(lambda _: Fate())
    return [attempt.history for attempt in census.attempts]


def open_node(census: Census, folder: RunFolder, notes: list[str]) -> metadata.Description:
    _check_format(folder)
    described, state = metadata.Description(), NodeState()
    try:
        described = metadata.read_description(folder)
    except HangproofError as error:
        notes.append(str(error))
    try:
        state = NodeState.load(folder) or state
    except HangproofError as error:
        notes.append(f"{error}, so how the run ended is not known")
    census.nodes[str(folder.path)] = state
    has_checkpoint = os.path.isfile(folder.path / SOURCES)
    for sources in (_json_in(folder.path / SOURCES) if has_checkpoint else [], state.sources):
        try:
            census.sources.add(sources)
        except (KeyError, TypeError, ValueError, OverflowError):
            notes.append(f"the source lines in {folder.path} are damaged")
    census.discover(folder, lambda _: True)
    unreadable = sorted(stem for stem in census.unreadable if Path(stem).parent == folder.ledgers)
    notes += [f"{stem}{records.DEFINITIONS} is damaged" for stem in unreadable[:5]]
    return described


def read(attempt: Attempt, fate_of: Callable[[Seat], Fate]) -> None:
    try:
        attempt.read(fate_of)
    except OverflowError:
        raise HangproofError(
            f"a ledger in {next(iter(attempt.seating.values())).folder} is damaged"
        ) from None
    for rank, reader in attempt.readers.items():
        log = attempt.history.ranks[rank]
        if reader.position < (fate_of(attempt.seating[rank]).records or 0):
            log.gap = log.gap or "the ledger is cut short"


def replace_log(history: History, log: RankLog) -> None:
    history.ranks[log.rank] = log
    for slots in history.slots.values():
        for calls in slots.values():
            calls.pop(log.rank, None)


def lacks_ledgers(census: Census) -> bool:
    """Whether a supervisor lists one that is not there."""
    found = {os.path.basename(stem) for stem in census.seats}
    return any(not found.issuperset(node.fates) for node in census.nodes.values())


def earlier_verdict(folder: RunFolder) -> list[str]:
    with contextlib.suppress(KeyError, TypeError):
        report = _json_in(folder.path / REPORT)
        return [f"when it ran, the verdict was {report['outcome']}: {report['summary']}"[:1000]]
    return []


def _check_format(folder: RunFolder) -> None:
    """The ledgers of another format could be misread, and a correct job be blamed."""
    for path in (folder.path / RUN, folder.path / NODE):
        content = _json_in(path)
        stored = content.get("format") if isinstance(content, dict) else None
        if type(stored) is int and stored > records.FORMAT:
            known = [f"{path} has format {stored}; this hangproof reads {records.FORMAT}, so upgrade it"]
            raise HangproofError("; ".join(known + earlier_verdict(folder)))


def _json_in(path: Path) -> Any:
    try:
        return plain_files.read_json(path)
    except (OSError, ValueError, RecursionError):
        return None
