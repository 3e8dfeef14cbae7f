"""The folder that `attach` leaves: `attach.json`, and beside it each rank's Flight Recorder dumps."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from hangproof.importers.flight_recorder.dump import MAX_RANKS
from hangproof.ledger import plain_files
from hangproof.ledger.records import decode_stack
from hangproof.model.attached import Local, NoDumpReason, NotInjected, RankSample, Snapshot, ThreadSample
from hangproof.model.errors import HangproofError, UsageError
from hangproof.model.operations import Raised
from hangproof.runs.folder import RunFolder

FILE = "attach.json"
FORMAT = 1
_DUMP = re.compile(r"dump-([\w-]+)-(\d+)")
Plain = TypeVar("Plain", ThreadSample, RankSample, Snapshot)


def is_in(folder: RunFolder) -> bool:
    return (folder.path / FILE).is_file()


def has_entries(dump: bytes) -> bool:
    return b"profiling_name" in dump


def write(folder: RunFolder, snapshot: Snapshot, libraries: Mapping[str, str]) -> None:
    """`libraries` has the library of each file that the dumps name, which only this machine can tell."""
    ranks = [
        {**sample._asdict(), "threads": [thread._asdict() for thread in sample.threads]}
        for sample in snapshot.ranks.values()
    ]
    folder.write(FILE, {"format": FORMAT, **snapshot._asdict(), "ranks": ranks, "libraries": libraries})


def write_dump(folder: RunFolder, backend: str, rank: int, dump: bytes) -> None:
    (folder.path / f"dump-{backend}-{rank}").write_bytes(dump)


def dumps_in(folder: RunFolder) -> dict[tuple[str, int], Path]:
    """By backend and rank."""
    names = filter(None, (_DUMP.fullmatch(file.name) for file in sorted(folder.path.iterdir())))
    return {(name[1], int(name[2])): folder.path / name[0] for name in names}


def read(folder: RunFolder) -> tuple[Snapshot, dict[str, str]]:
    """With the libraries that `write` was given."""
    path = folder.path / FILE
    try:
        stored = plain_files.read_json(path)
        if stored["format"] > FORMAT:
            raise HangproofError(f"{path} has a newer format, {stored['format']}; upgrade hangproof")
        return _snapshot(stored), _texts(stored["libraries"])
    except OSError as error:
        raise HangproofError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise HangproofError(f"{path} is damaged") from None


def are_of_one_job(one: Snapshot, other: Snapshot) -> bool:
    """Whether nothing shows that they are of two. A launcher may not give every node the same variables."""
    if any(one.job[name] != other.job[name] for name in one.job.keys() & other.job.keys()):
        return False
    shared = [(one.ranks[rank], other.ranks[rank]) for rank in one.ranks.keys() & other.ranks.keys()]
    return all((ours.host, ours.pid) == (theirs.host, theirs.pid) for ours, theirs in shared)


def merged(snapshots: Sequence[Snapshot]) -> Snapshot:
    """The nodes of one job, oldest first. Of a rank that was seen twice, the later look counts."""
    ranks = {rank: sample for each in snapshots for rank, sample in each.ranks.items()}
    no_dumps = [
        note._replace(ranks=own)
        for each in snapshots
        for note in each.no_dumps
        if (own := tuple(rank for rank in note.ranks if ranks.get(rank) is each.ranks.get(rank)))
    ]
    exited = {rank for each in snapshots for rank in each.exited}
    return Snapshot(
        {rank: ranks[rank] for rank in sorted(ranks.keys() - exited)},
        max(each.world_size for each in snapshots),
        {name: value for each in snapshots for name, value in each.job.items()},
        tuple(sorted(exited)),
        snapshots[-1].time,
        min(each.seconds for each in snapshots),
        any(each.is_injected for each in snapshots),
        tuple(no_dumps),
        any(each.is_numbered_by_start for each in snapshots),
        tuple(dict.fromkeys(file for each in snapshots for file in each.edited)),
    )


def check_one_job(snapshots: Mapping[Path, Snapshot]) -> None:
    for path, one in snapshots.items():
        if other := next((name for name, each in snapshots.items() if not are_of_one_job(one, each)), None):
            raise UsageError(f"{path} and {other} are of different jobs; explain them one at a time")


def _snapshot(stored: dict[str, Any]) -> Snapshot:
    ranks = {sample.rank: sample for sample in map(_rank, stored["ranks"])}
    snapshot = _with_plain_fields(Snapshot(ranks, 0, _texts(stored["job"])), stored)._replace(
        exited=tuple(map(int, stored["exited"])),
        no_dumps=tuple(
            NotInjected(tuple(map(int, own)), why, str(error)) for own, why, error in stored["no_dumps"]
        ),
        edited=tuple(map(str, stored["edited"])),
    )
    is_in_range = all(0 <= rank < snapshot.world_size <= MAX_RANKS for rank in (*ranks, *snapshot.exited))
    if (
        not ranks
        or not is_in_range
        or any(note.reason not in get_args(NoDumpReason) for note in snapshot.no_dumps)
    ):
        raise ValueError
    return snapshot


def _rank(stored: dict[str, Any]) -> RankSample:
    threads, raised = tuple(map(_thread, stored["threads"])), stored["handling"]
    values = tuple(Local(int(depth), str(name), value) for depth, name, value in stored["values"])
    if not all(
        0 <= depth < len(threads[0].stack) and isinstance(value, int | float | None)
        for depth, _, value in values
    ):
        raise ValueError
    if threads[0].kind != "main":
        raise ValueError
    groups = tuple((str(name), tuple(map(int, ranks))) for name, ranks in stored.get("groups", ()))
    handling = Raised(str(raised[0]), str(raised[1]), decode_stack(raised[2])) if raised else None
    return _with_plain_fields(
        RankSample(
            0,
            threads,
            values=values,
            handling=handling,
            groups=groups,
            times_out_in=_seconds(stored.get("times_out_in")),
        ),
        stored,
    )


def _thread(stored: dict[str, Any]) -> ThreadSample:
    thread = _with_plain_fields(ThreadSample(decode_stack(stored["stack"])), stored)
    return thread._replace(wakes_in=_seconds(stored["wakes_in"]))


def _seconds(stored: Any) -> float | None:
    return None if stored is None else float(stored)


def _with_plain_fields(example: Plain, stored: dict[str, Any]) -> Plain:
    """Take each number, flag and string from what was stored, as the type that the example has there."""
    kinds = {name: type(value) for name, value in example._asdict().items() if name in stored}
    return example._replace(
        **{name: kind(stored[name]) for name, kind in kinds.items() if kind in (int, float, bool, str)}
    )


def _texts(stored: dict[Any, Any]) -> dict[str, str]:
    return {str(name): str(value) for name, value in stored.items()}
