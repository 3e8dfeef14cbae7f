"""Read the Flight Recorder dumps that `attach --inject` has fetched, beside what it saw of the live ranks."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from pathlib import Path

from hangproof.importers.flight_recorder import assembly, backward_calls, files
from hangproof.importers.flight_recorder.assembly import Dumps
from hangproof.importers.flight_recorder.dump import Dump
from hangproof.importers.py_spy import absolute
from hangproof.importers.snapshots import has_entries
from hangproof.ledger import plain_files
from hangproof.model.attached import RankSample, Snapshot
from hangproof.model.frames import Frame, frame_at, user_frames
from hangproof.model.history import CallSite, RankLog
from hangproof.model.source import Sources

_BYTES_TO_THE_FIRST_ENTRY = 1 << 20


def read(
    paths: Mapping[tuple[str, int], Path], snapshot: Snapshot, libraries: Mapping[str, str], sources: Sources
) -> list[Dumps]:
    """One history for each backend that has been used. `paths` are by backend and rank."""
    own = {key: path for key, path in paths.items() if key[1] in snapshot.ranks}
    used = {
        key[0] for key, path in own.items() if has_entries(plain_files.read(path, _BYTES_TO_THE_FIRST_ENTRY))
    }
    return [
        _assemble([path for key, path in own.items() if key[0] == backend], snapshot, libraries, sources)
        for backend in sorted(used)
    ]


def frames_in(dumps: Collection[Dumps]) -> set[Frame]:
    logs = (log for each in dumps for log in each.history.ranks.values())
    sites = {id(call.site): call.site for log in logs for call in log.calls}
    return {frame for site in sites.values() for frame in site.stack if frame.line}


def _assemble(paths: list[Path], snapshot: Snapshot, libraries: Mapping[str, str], sources: Sources) -> Dumps:
    found = files.read(paths)
    for rank, dump in found.dumps.items():
        _relocate(dump, snapshot.ranks[rank].cwd, libraries)
        groups = snapshot.ranks[rank].groups
        dump.members |= {name: own for name, own in groups if all(0 <= n < snapshot.world_size for n in own)}
    backward_calls.give_stacks(
        found.dumps, {rank: sample.main.stack for rank, sample in snapshot.ranks.items()}, sources
    )
    dumps = assembly.assemble(found._replace(world_size=max(found.world_size, snapshot.world_size)))
    for rank, sample in snapshot.ranks.items():
        _add_exception(dumps.history.ranks[rank], sample)
    return dumps


def _relocate(dump: Dump, cwd: str, libraries: Mapping[str, str]) -> None:
    """Give each frame the path and the library that it has on the rank's machine."""

    def frame_of(frame: Frame) -> Frame:
        file = absolute(frame.file, cwd) if frame.line else frame.file
        if file in libraries:
            return frame._replace(file=file, library=libraries[file])
        return frame if file == frame.file else frame_at(file, frame.line, frame.function)

    kinds = {id(entry.kind): entry.kind for entry in dump.entries}
    sites = {kind.site: CallSite(tuple(map(frame_of, kind.site.stack))) for kind in kinds.values()}
    moved = {key: kind._replace(site=sites[kind.site]) for key, kind in kinds.items()}
    dump.entries = [entry._replace(kind=moved[id(entry.kind)]) for entry in dump.entries]


def _add_exception(log: RankLog, sample: RankSample) -> None:
    """To the rank's last call, if the rank is still in that."""
    raised = sample.handling
    if raised and log.calls and user_frames(log.calls[-1].site.stack) == user_frames(sample.main.stack):
        log.calls[-1].handling = raised
