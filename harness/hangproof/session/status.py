"""Find running jobs, and read where they stand. This only reads their folders and /proc."""

from __future__ import annotations

import contextlib
import os
import time
from pathlib import Path

import psutil

from hangproof.judge import slow_ranks, status
from hangproof.judge.diagnose import is_provable
from hangproof.launch import processes
from hangproof.ledger import exits, plain_files, records
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.status import JobStatus
from hangproof.runs import loading
from hangproof.runs.folder import REPORT, RunFolder, runs_under
from hangproof.runs.identity import RankIdentity
from hangproof.runs.index import LedgerIndex
from hangproof.runs.node import NODE, NodeState, ProcessStatus

_SILENT_SECONDS = 60.0  # a watching supervisor saves every second, but clocks differ, and NFS caches
_STILL_SECONDS = 2.0


def running_jobs(path: Path | None) -> list[JobStatus]:
    """Those in a folder. With none: those in the working folder, or else all of the user's on this machine."""
    if path and not path.is_dir():
        raise UsageError(f"{path} is not a folder; name a run folder, or an --out folder")
    folders = _runs_in((path or Path()).absolute())
    found = _read_all(folders) or ([] if path else _read_all(_runs_with_open_ledgers()))
    if not found:
        raise HangproofError(_why_none(path, folders))
    return found


def _runs_in(path: Path) -> list[RunFolder]:
    return [run for run in (*runs_under(path), RunFolder(path)) if run.ledgers.is_dir()]


def _runs_with_open_ledgers() -> list[RunFolder]:
    own = (each for each in psutil.process_iter(["uids"]) if os.getuid() in (each.info["uids"] or ())[:1])
    files = (Path(name) for process in own for name in processes.open_files(process.pid))
    runs = {file.parent.parent for file in files if file.suffix == records.RECORDS}
    return [run for run in map(RunFolder, sorted(runs)) if run.ledgers.is_dir()]


def _read_all(folders: list[RunFolder]) -> list[JobStatus]:
    """One for each job, whatever number of nodes it has."""
    jobs, seen = [], set[str]()
    for folder in folders:
        own = NodeState.load_if_readable(folder) or NodeState()
        if str(folder.path) in seen or (own.ending and not own.ending.signal):
            continue
        peers = [other for other in folder.siblings() if other.path.name in own.peers]
        if job := _read([folder, *peers]):
            jobs.append(job)
            seen.update(str(peer.path) for peer in peers)
    return jobs


def _read(nodes: list[RunFolder]) -> JobStatus | None:
    """None if no rank is running."""
    index = LedgerIndex()
    for node in nodes:
        loading.open_node(index, node, [])
    for attempt in reversed(index.attempts):
        living = {rank for rank, member in attempt.members.items() if _is_running(member, index)}
        if living:
            break
    else:
        return None
    attempt.read_once(lambda member: ProcessStatus(gone=member.rank not in living))
    history, steps = attempt.history, {rank: reader.step for rank, reader in attempt.readers.items()}
    ranks = status.of_ranks(history, steps, time.time())
    # The ledgers of a job that moves are read at different moments, and can then look like a deadlock.
    waits = [rank.seconds for rank in ranks if rank.doing in ("waiting", "queued")]
    is_broken = min(waits, default=0) >= _STILL_SECONDS and is_provable(history)
    slow = () if is_broken else slow_ranks.find(history)
    has_report = (nodes[0].path / REPORT).exists()
    return JobStatus(str(nodes[0].path), tuple(history.backends), ranks, slow, is_broken, has_report)


def _is_running(rank: RankIdentity, index: LedgerIndex) -> bool:
    if rank.host in ("", exits.host()):
        files = processes.open_files(rank.pid)  # none of another user's process
        is_ours = any(name.endswith(rank.name + records.RECORDS) for name in files)
        return is_ours or (not files and bool(rank.host) and processes.is_alive(rank.pid))
    with contextlib.suppress(OSError):
        is_watched = time.time() - os.path.getmtime(os.path.join(rank.folder, NODE)) < _SILENT_SECONDS
        return is_watched and not index.nodes[rank.folder].ending and not index.stored_status(rank).gone
    return False


def _why_none(path: Path | None, folders: list[RunFolder]) -> str:
    where = f"in {path}" if path else "on this machine under hangproof"
    with contextlib.suppress(IndexError, OSError, ValueError, KeyError, TypeError, RecursionError):
        report = plain_files.read_json(folders[-1].path / REPORT)
        latest = os.path.relpath(folders[-1].path)
        return f"no job is running {where}. {latest} ended as {report['outcome']}: {report['summary']}"
    return f"no job is running {where}. For one that was started without hangproof, try `hangproof attach`"
