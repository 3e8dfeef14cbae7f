"""Judge what `attach` has collected, on one node or several."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from hangproof.importers import fetched_dumps, snapshots
from hangproof.importers.flight_recorder.assembly import Dumps
from hangproof.judge import stack_samples
from hangproof.judge.attempts import Judged
from hangproof.judge.stacks_and_dumps import diagnose_both
from hangproof.ledger import plain_files
from hangproof.model import attached, causes
from hangproof.model.attached import Snapshot
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.findings import Finding
from hangproof.model.history import History
from hangproof.model.notes import AboutAttach, EditedSource, NoRecord, Note, Unreadable
from hangproof.runs.folder import PAGE, REPORT, SOURCES, RunFolder, is_our_page, runs_under
from hangproof.runs.sources import SourceStore
from hangproof.session.result import Result, write_up

_AT_ONCE = 120.0  # seconds between two nodes that are worth no note
_OF_ONE_HANG = 3600.0  # a folder that is further apart in time is merged only if it is named


def explain(paths: Sequence[Path], out: Path | None) -> Result | None:
    """None if these are not folders that `attach` wrote."""
    named = {path: _folder_at(path.absolute()) for path in paths}
    folders = [folder for folder in named.values() if folder]
    if not folders:
        return None
    if other := next((path for path, folder in named.items() if not folder), None):
        raise UsageError(
            f"{folders[0].path} was written by attach and {other} was not; explain them one at a time"
        )
    nodes = _with_other_nodes(folders)
    sources, notes = SourceStore(foreign=True), list[Note]()
    libraries: dict[str, str] = {}
    dump_files: dict[tuple[str, int], Path] = {}
    for folder, (snapshot, own_libraries) in nodes.items():
        libraries |= own_libraries
        dump_files = {key: file for key, file in dump_files.items() if key[1] not in snapshot.ranks}
        dump_files |= snapshots.dumps_in(folder)
        try:
            sources.add(plain_files.read_json(folder.path / SOURCES))
        except (OSError, ValueError, LookupError, TypeError, RecursionError):
            notes.append(Unreadable(f"{folder.path / SOURCES} cannot be read"))
    looks = [snapshot for snapshot, _ in nodes.values()]
    if (apart := looks[-1].time - looks[0].time) > _AT_ONCE:
        notes.append(AboutAttach(attached.TakenApart(apart)))
    snapshot, dumps = snapshots.merged(looks), []
    try:
        dumps = fetched_dumps.read(dump_files, snapshot, libraries, sources)
    except (HangproofError, OSError) as error:
        notes.append(Unreadable(str(error)))
    history, finding = judge(snapshot, dumps, sources)
    folder = RunFolder(out) if out else folders[0]
    judged = Judged(history, finding.with_notes(*notes))
    # The page of one node has the verdict of that node alone.
    result = write_up(
        judged, folder, new_page=bool(out), old_page=len(nodes) == 1 and is_our_page(folder.page)
    )
    return replace(result, nodes=list(nodes))


def judge(snapshot: Snapshot, dumps: Sequence[Dumps], sources: SourceStore) -> Judged:
    """By the stacks; or by the dumps of one backend, where those say more."""
    live = stack_samples.history_of(snapshot, sources)
    by_stacks = stack_samples.diagnose_samples(live, snapshot)
    states = stack_samples.states_of(snapshot, sources)
    judged = []
    for history, notes, progress in dumps:
        history = replace(history, sources=sources)
        found = diagnose_both(history, progress, states, by_stacks)
        judged.append(Judged(_with_stacks(history, live, found), (found or by_stacks).with_notes(*notes)))
    history, finding = max(judged, key=_how_telling, default=Judged(live, by_stacks))
    # `Unseen` says the same, and what to do about it.
    kept = tuple(note for note in finding.notes if not (live.absent and isinstance(note, NoRecord)))
    return Judged(history, replace(finding, notes=(*kept, *_notes(snapshot, live, finding))))


def _how_telling(judged: Judged) -> tuple[bool, bool, int]:
    calls = max(log.collectives for log in judged.history.ranks.values())
    return judged.finding.certain, not isinstance(judged.finding.evidence, causes.OnStacks), calls


def _with_stacks(history: History, live: History, found: Finding | None) -> History:
    """A rank that gave no dump has been seen all the same."""
    logs = {
        rank: replace(history.ranks[rank], stacks=log.stacks, absent=log.absent, gone=log.gone)
        for rank, log in live.ranks.items()
    }
    if found is None:  # the page is not to show waits that the verdict has set aside
        logs = {rank: replace(log, waits={}) for rank, log in logs.items()}
    return replace(history, ranks=history.ranks | logs)


def _notes(snapshot: Snapshot, live: History, finding: Finding) -> Iterator[Note]:
    evidence = finding.evidence
    is_working = isinstance(evidence, causes.OnStacks) and isinstance(evidence.found, attached.Working)
    is_held_up = isinstance(evidence, causes.OnStacks) and isinstance(evidence.found, attached.HeldUp)
    own: list[attached.Note] = [] if is_working else [*stack_samples.differing_values(snapshot)]
    own += snapshot.no_dumps
    if live.absent:
        own.append(attached.Unseen(tuple(live.absent)))
    if snapshot.is_numbered_by_start:
        own.append(attached.NumberedByStart())
    if not snapshot.is_injected and not is_working and not is_held_up:
        own.append(attached.MayInject())
    yield from (EditedSource(file, is_shown_as_loaded=False) for file in snapshot.edited)
    yield from map(AboutAttach, [*own, attached.Watched(snapshot.seconds)])


def _folder_at(path: Path) -> RunFolder | None:
    """The folder itself, or the latest in a folder of runs, if `attach` wrote that."""
    path = path.parent if path.name in (REPORT, PAGE, snapshots.FILE) and path.is_file() else path
    inside = runs_under(path)
    latest = RunFolder(path) if snapshots.is_in(RunFolder(path)) or not inside else inside[-1]
    return RunFolder(Path(os.path.realpath(latest.path))) if snapshots.is_in(latest) else None


def _with_other_nodes(named: Sequence[RunFolder]) -> dict[RunFolder, tuple[Snapshot, dict[str, str]]]:
    """With those that lie beside them and have further ranks of the job, as under a shared --out. Oldest first."""
    nodes = {folder: snapshots.read(folder) for folder in named}
    snapshots.check_one_job({folder.path: snapshot for folder, (snapshot, _) in nodes.items()})
    for sibling in (
        each for folder in named for each in reversed(folder.siblings()) if snapshots.is_in(each)
    ):
        known = [snapshot for snapshot, _ in nodes.values()]
        lacking = set(range(max(each.world_size for each in known))).difference(
            *(each.ranks for each in known)
        )
        if sibling not in nodes and lacking:
            try:
                stored = snapshots.read(sibling)
            except HangproofError:  # it is not known to be of this job
                continue
            is_a_peer = all(snapshots.are_of_one_job(stored[0], each) for each in known)
            is_a_peer &= abs(stored[0].time - known[0].time) < _OF_ONE_HANG
            if is_a_peer and lacking & stored[0].ranks.keys():
                nodes[sibling] = stored
    return dict(sorted(nodes.items(), key=lambda node: node[1][0].time))
