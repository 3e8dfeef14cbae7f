"""Judge a stored run again, or a job's Flight Recorder dumps. Several folders are the nodes of one job."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hangproof.importers.flight_recorder import assembly, files
from hangproof.judge import waiting
from hangproof.judge.attempts import is_provable
from hangproof.judge.diagnose import name_gaps
from hangproof.judge.explaining import name_call
from hangproof.judge.referee import Referee
from hangproof.judge.snapshots import diagnose_snapshots
from hangproof.model.diagnosis import Ending
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.history import History, RankLog
from hangproof.model.verdict import Verdict
from hangproof.model.wording import name_ranks
from hangproof.runs import loading
from hangproof.runs.attempt import Attempt
from hangproof.runs.folder import PAGE, REPORT, RunFolder, runs_in
from hangproof.runs.identity import Seat
from hangproof.runs.index import Census
from hangproof.runs.node import Fate, NodeState
from hangproof.session.pages import Page
from hangproof.session.verdicts import conclude_watch, write_up

_MOST_WAITS = 4


def explain(paths: Sequence[Path], out: Path | None = None, page: Page | None = None) -> Verdict:
    """`out` is where the caller will keep the report, and the `page`."""
    folders: dict[str, RunFolder] = {}
    dumps: dict[str, Path] = {}
    for path in map(Path.absolute, paths):
        nodes = _nodes_in(path)
        folders |= {os.path.realpath(node.path): node for node in nodes}
        dumps |= {os.path.realpath(file): file for file in ([] if nodes else _dumps_in(path))}
    if folders and dumps:
        folder, dump = next(iter(folders)), next(iter(dumps))
        raise UsageError(f"{folder} is a run folder and {dump} is not; explain them one at a time")
    if page:
        page.nodes = list(folders.values())
    if dumps:
        return _explain_dumps(list(dumps.values()), out, page)
    return _explain_run(list(folders.values()), out, page)


def _explain_dumps(dumps: list[Path], out: Path | None, page: Page | None) -> Verdict:
    history, timeouts, notes, is_aligned = assembly.assemble(files.read(dumps))
    found = diagnose_snapshots(history, timeouts, is_aligned)
    return write_up(history, replace(found, notes=(*notes, *found.notes)), out or dumps[0].parent, page)


def _explain_run(folders: list[RunFolder], out: Path | None, page: Page | None) -> Verdict:
    census, notes = Census(foreign=True), list[str]()
    asked = [loading.open_node(census, folder, notes) for folder in folders]
    described = max(asked, key=lambda described: (len(described.faults), described.backend or ""))
    _check_one_job(census)

    def fate_of(seat: Seat) -> Fate:
        stored = census.stored_fate(seat)
        return stored if census.nodes[seat.folder].ending else stored._replace(records=None, signals=None)

    # A supervisor that ended has listed every ledger that counts. Others came later, or were let go.
    listed = [a for a in census.attempts if any(fate_of(seat).records != 0 for seat in a.seating.values())]
    attempts = listed or census.attempts[-1:]
    for attempt in attempts:
        loading.read(attempt, fate_of)
        notes += _judge_without_gaps(attempt)
    logs = [log for attempt in attempts[-1:] for log in attempt.history.ranks.values()]
    if notes or any(log.gap for log in logs) or loading.lacks_ledgers(census):
        notes += loading.earlier_verdict(folders[0])
    referees = [Referee(attempt.history) for attempt in attempts]
    if referees and not any(node.ending for node in census.nodes.values()) and not is_provable(referees[-1]):
        notes += _last_waits(referees[-1].history)
    run_dir = out or folders[0].path
    return conclude_watch(
        census, referees, Ending("unknown"), described.backend, run_dir, described.faults, notes, page
    )


def _last_waits(history: History) -> list[str]:
    """The job may have been healthy, so this is no verdict."""
    alike: dict[tuple[str, str], list[int]] = {}
    for rank, call in waiting.pending_calls(history).items():
        if missing := waiting.missing_ranks(history, call):
            alike.setdefault((name_call(call), name_ranks(missing)), []).append(rank)
    return [
        f"where the record ends, {name_ranks(ranks)} {'were' if ranks[1:] else 'was'} waiting in {call} for {missing}"
        for (call, missing), ranks in list(alike.items())[:_MOST_WAITS]
    ]


def _judge_without_gaps(attempt: Attempt) -> list[str]:
    """Where the whole ledgers prove a mismatch among themselves, treat the others as missing."""
    history = attempt.history
    gaps = {rank for rank, log in history.ranks.items() if log.gap}
    found = Referee(history).mismatches() if gaps else []
    if not found or any(not gaps.isdisjoint((m.one.rank, m.other.rank)) for m in found):
        return []
    notes = name_gaps(history)
    for rank in gaps:
        loading.replace_log(history, RankLog(rank, absent=True))
    return notes


def _nodes_in(path: Path) -> list[RunFolder]:
    """A run folder, or the latest in a folder of them, with the other nodes that lie beside it."""
    if not os.path.exists(path):
        raise UsageError(f"no such folder or file: {path}")
    path = path.parent if path.is_file() and path.name in (REPORT, PAGE) else path
    inside = [
        folder for parent in (path, path / "runs", path / ".hangproof/runs") for folder in runs_in(parent)
    ]
    runs = [folder for folder in (*inside, RunFolder(path)) if os.path.isdir(folder.ledgers)]
    # A working folder may hold both today's dumps and last week's runs.
    if not runs or (runs[-1].path.parent not in (path, path.parent) and files.in_folder(path)):
        return []
    own = _state_of(runs[-1]) or NodeState()
    return [runs[-1], *(other for other in runs[-1].siblings() if _is_peer(own, other))]


def _dumps_in(path: Path) -> list[Path]:
    if path.is_file() and path.name not in (REPORT, PAGE):
        return [path]
    found = files.in_folder(path) if path.is_dir() else []
    if not found:
        raise UsageError(
            f"{path} is not a hangproof run folder, and has none in it, nor a Flight Recorder dump "
            "whose name ends in its rank"
        )
    return found


def _state_of(folder: RunFolder) -> NodeState | None:
    try:
        return NodeState.load(folder)
    except HangproofError:  # it is named when the folder is read
        return None


def _is_peer(own: NodeState, other: RunFolder) -> bool:
    state = _state_of(other) if own.peers or own.tokens else None
    if state is None or (own.tokens and state.tokens):
        return state is not None and bool(own.tokens & state.tokens)
    return other.path.name in own.peers


def _check_one_job(census: Census) -> None:
    shared = [{seat.folder for seat in attempt.seating.values()} for attempt in census.attempts]
    recorded = [name for name in census.nodes if any(name in folders for folders in shared)]
    for name in recorded if len(recorded) > 1 else ():
        if not any(name in folders and len(folders) > 1 for folders in shared):
            other = next(other for other in recorded if other != name)
            raise UsageError(f"{name} and {other} are not nodes of one job; explain them one at a time")
