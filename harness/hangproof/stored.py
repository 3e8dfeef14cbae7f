"""Judge stored runs again. Several folders are merged as the nodes of one job."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from pathlib import Path

from hangproof.judge.referee import Referee
from hangproof.ledger import records
from hangproof.ledger.census import Census
from hangproof.ledger.folder import RUN, RunFolder, runs_in
from hangproof.ledger.node import Fate, NodeState
from hangproof.ledger.roster import Seat
from hangproof.model.diagnosis import Ending
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.faults import Fault, parse_all
from hangproof.model.verdict import Verdict
from hangproof.verdicts import conclude_watch


def explain(paths: Sequence[Path], out: Path | None = None) -> Verdict:
    """`out` is where the caller will keep the report."""
    folders = list(
        {os.path.realpath(f.path): f for path in paths for f in _nodes_in(path.absolute())}.values()
    )
    census = Census()
    backend, faults = max(map(_asked_for, folders), key=lambda asked: (len(asked[1]), asked[0] or ""))
    for folder in folders:
        state = census.nodes[str(folder.path)] = NodeState.load(folder) or NodeState()
        try:
            census.sources.add(state.sources)
        except (KeyError, TypeError, ValueError):
            raise HangproofError(f"the source lines in {folder.path} are damaged") from None
        census.discover(folder, lambda _: True)
    _check_one_job(census)

    def fate_of(seat: Seat) -> Fate:
        stored = census.stored_fate(seat)
        return stored if census.nodes[seat.folder].ending else stored._replace(records=None, signals=None)

    # A supervisor that ended has listed every ledger that counts. Others came later, or were let go.
    listed = [a for a in census.attempts if any(fate_of(seat).records != 0 for seat in a.seating.values())]
    attempts = listed or census.attempts[-1:]
    for attempt in attempts:
        attempt.read(fate_of)
        for rank, reader in attempt.readers.items():
            log = attempt.history.ranks[rank]
            if reader.position < (fate_of(attempt.seating[rank]).records or 0):
                log.gap = log.gap or "the ledger is cut short"
    referees = [Referee(attempt.history) for attempt in attempts]
    return conclude_watch(census, referees, Ending("unknown"), backend, out or folders[0].path, faults)


def _nodes_in(path: Path) -> list[RunFolder]:
    """A run folder, or the latest in a folder of them, with the other nodes that lie beside it."""
    if not path.exists():
        raise UsageError(f"no such folder: {path}")
    path = path.parent if path.is_file() and path.name == "report.json" else path
    inside = [
        folder for parent in (path, path / "runs", path / ".hangproof/runs") for folder in runs_in(parent)
    ]
    runs = [folder for folder in (*inside, RunFolder(path)) if folder.ledgers.is_dir()]
    if not runs:
        raise UsageError(f"{path} is not a hangproof run folder, and has none in it")
    own = NodeState.load(runs[-1]) or NodeState()
    return [runs[-1], *(other for other in runs[-1].siblings() if _is_peer(own, other))]


def _is_peer(own: NodeState, other: RunFolder) -> bool:
    try:
        state = NodeState.load(other) if own.peers or own.tokens else None
    except HangproofError:
        return False
    if state is None or (own.tokens and state.tokens):
        return state is not None and bool(own.tokens & state.tokens)
    return other.path.name in own.peers


def _asked_for(folder: RunFolder) -> tuple[str | None, tuple[Fault, ...]]:
    path = folder.path / RUN
    try:
        described = json.loads(path.read_bytes())
        stored_format, backend = described["format"], described["backend"]
    except FileNotFoundError:  # the disk was full
        return None, ()
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise HangproofError(f"{path} is damaged") from None
    if stored_format != records.FORMAT:
        raise HangproofError(f"{path} has format {stored_format}; this hangproof reads {records.FORMAT}")
    return backend and str(backend), parse_all(described.get("faults", ()))


def _check_one_job(census: Census) -> None:
    shared = [{seat.folder for seat in attempt.seating.values()} for attempt in census.attempts]
    recorded = [name for name in census.nodes if any(name in folders for folders in shared)]
    for name in recorded if len(recorded) > 1 else ():
        if not any(name in folders and len(folders) > 1 for folders in shared):
            other = next(other for other in recorded if other != name)
            raise UsageError(f"{name} and {other} are not nodes of one job; explain them one at a time")
