"""Judge a stored run again, or a job's Flight Recorder dumps, or its logs. Several folders are the nodes of one job."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hangproof.importers.flight_recorder import assembly, files
from hangproof.importers.logs import files as log_files
from hangproof.judge import flight_recorder
from hangproof.judge.attempts import Judged
from hangproof.judge.diagnose import is_provable, last_waits
from hangproof.model.ending import Ending
from hangproof.model.errors import UsageError
from hangproof.model.notes import NoSource
from hangproof.runs import loading
from hangproof.runs.folder import PAGE, REPORT, RunFolder, is_our_page, runs_under
from hangproof.runs.node import NodeState
from hangproof.session import attached
from hangproof.session.result import Result, judge_run, write_up


def explain(paths: Sequence[Path], out: Path | None = None) -> Result:
    """With `out`, the result has a page, and says that it is kept there. Nothing is written."""
    if result := attached.explain(paths, out):
        return result
    nodes, dumps, log_paths = _find(paths)
    if log_paths:
        from hangproof.session import logs  # its many patterns are slow to compile

        return write_up(
            logs.judge(log_paths), RunFolder(out or log_paths[0].absolute().parent), new_page=bool(out)
        )
    history, finding = _judge_dumps(dumps) if dumps else _judge_folders(nodes)
    # The rules that tell an extra call from a skipped one read the conditions around it.
    line = finding.places[0].frame if finding.divergence and finding.places else None
    if line and history.sources.text(line.file, line.line) is None:
        finding = finding.with_notes(NoSource(line.file))
    folder = RunFolder(out or (dumps[0].parent if dumps else nodes[0].path))
    result = write_up(Judged(history, finding), folder, new_page=bool(out), old_page=is_our_page(folder.page))
    return replace(result, nodes=nodes)


def _judge_dumps(paths: list[Path]) -> Judged:
    for entries in (files.FIRST_ENTRIES, files.MAX_ENTRIES):
        found = files.read(paths, entries)
        history, notes, progress = assembly.assemble(found)
        finding = flight_recorder.diagnose_dumps(history, progress)
        has_more = any(dump.unread for dump in found.dumps.values())
        if not has_more or not flight_recorder.may_have_begun_earlier(history, finding):
            break
    return Judged(replace(history, is_from_dumps=True), replace(finding, notes=(*finding.notes, *notes)))


def _judge_folders(folders: list[RunFolder]) -> Judged:
    index, attempts, described, notes = loading.load(folders)
    has_ended = any(node.ending for node in index.nodes.values())
    if attempts and not has_ended and not is_provable(attempts[-1].history):
        notes += last_waits(attempts[-1].history)
    history, finding = judge_run(index, attempts, Ending("unknown"), described.backend, described.faults)
    return Judged(history, finding.with_notes(*notes))


def _find(paths: Sequence[Path]) -> tuple[list[RunFolder], list[Path], list[Path]]:
    """The run folders, or else the dumps, or else the logs, that the user has named."""
    folders: dict[str, RunFolder] = {}
    named: dict[str, Path] = {}
    for path in paths:
        if path == log_files.STANDARD_INPUT:
            named[log_files.name_of(path)] = path
        elif nodes := _nodes_in(path.absolute()):
            folders |= {os.path.realpath(node.path): node for node in nodes}
        else:
            named |= {os.path.realpath(file): file for file in _files_in(path.absolute())}
    if folders and named:
        folder, file = next(iter(folders)), next(iter(named))
        raise UsageError(f"{folder} is a run folder and {file} is not; explain them one at a time")
    dumps = files.among(list(named.values()))
    are_dumps = set(dumps)
    rest = [file for file in named.values() if file not in are_dumps]
    if dumps and rest:
        raise UsageError(
            f"{dumps[0]} is a Flight Recorder dump and {log_files.name_of(rest[0])} is not; "
            "explain them one at a time, the dumps first"
        )
    return list(folders.values()), dumps, rest


def _nodes_in(path: Path) -> list[RunFolder]:
    """A run folder, or the latest in a folder of them, with the other nodes that lie beside it."""
    if not os.path.exists(path):
        raise UsageError(f"no such folder or file: {path}")
    path = path.parent if path.is_file() and path.name in (REPORT, PAGE) else path
    runs = [folder for folder in (*runs_under(path), RunFolder(path)) if os.path.isdir(folder.ledgers)]
    # A working folder may hold both today's dumps and last week's runs.
    if not runs or (runs[-1].path.parent not in (path, path.parent) and files.in_folder(path)):
        return []
    own = NodeState.load_if_readable(runs[-1]) or NodeState()
    return [runs[-1], *(other for other in runs[-1].siblings() if _is_peer(own, other))]


def _files_in(path: Path) -> list[Path]:
    """The file itself, which may be a pipe; or a folder's dumps, which say more than its logs."""
    if not path.is_dir() and path.name not in (REPORT, PAGE):
        return [path]
    found = (files.in_folder(path) or log_files.in_folder(path)) if path.is_dir() else []
    if not found:
        raise UsageError(
            f"{path} is not a hangproof run folder, and has none in it, nor a Flight Recorder dump "
            "whose name ends in its rank, nor a log"
        )
    return found


def _is_peer(own: NodeState, other: RunFolder) -> bool:
    state = NodeState.load_if_readable(other) if own.peers or own.store_names else None
    if state is None:
        return False
    if own.store_names and state.store_names:
        return bool(own.store_names & state.store_names)
    return other.path.name in own.peers
