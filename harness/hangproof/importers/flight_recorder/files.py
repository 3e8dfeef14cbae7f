"""Find a job's dumps. A dump does not say whose it is: the rank is the number that ends its name."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Generator, Sequence
from pathlib import Path
from typing import NamedTuple

from hangproof.importers.flight_recorder import plain_data, workers
from hangproof.importers.flight_recorder.dump import MAX_RANKS, Dump, Parser
from hangproof.importers.flight_recorder.plain_data import Unreadable
from hangproof.ledger import plain_files
from hangproof.model.errors import HangproofError, UsageError

MAX_FILE_BYTES = 32 << 20
MAX_ENTRIES = 400_000  # of all ranks together
FIRST_ENTRIES = 100_000  # of those, the ones that are read at first: most hangs show in the last few
_BYTES_FOR_WORKERS = 2 << 20  # less is read sooner than processes start
_RANK = re.compile(r"(\d+)(\.(json|pkl|pickle|pt|bin|dump|trace))?$")
_SIGNS = (b"pg_config", b"entries", b"profiling_name", b"collective_seq_id")
_SAMPLE_BYTES = 1 << 16
_MOST_NAMED = 5


class Found(NamedTuple):
    dumps: dict[int, Dump]
    world_size: int  # at least
    problems: list[str]


def in_folder(folder: Path) -> list[Path]:
    """The files that look like dumps, and those that are named as they are: such a one may be damaged."""
    try:
        numbered = [file for file in sorted(folder.iterdir()) if _RANK.search(file.name) and file.is_file()]
    except OSError as error:
        raise UsageError(f"cannot read {folder}: {error.strerror}") from None
    families: set[str] = set()
    for file in numbered:
        if _family(file) not in families and _looks_like_one(file):
            families.add(_family(file))
    return [file for file in numbered if _family(file) in families]


def among(files: Sequence[Path]) -> list[Path]:
    """Those of the files that are dumps, or are meant to be. A log's name may end in a number too."""
    families = {_family(file) for file in files if _looks_like_one(file) or _is_a_damaged_one(file)}
    return [file for file in files if _family(file) in families]


def read(files: Sequence[Path], entries: int = MAX_ENTRIES) -> Found:
    """Read the latest `entries` of all ranks together, and those of older calls that are unfinished."""
    ranks = {file: _rank_of(file) for file in files}
    share = entries // len(set(ranks.values()))
    problems, room = [], entries + MAX_ENTRIES
    dumps: dict[int, Dump] = {}
    taken: dict[tuple[int, bool], Path] = {}
    with contextlib.closing(_parsed(list(ranks), share)) as parsed:
        for (file, rank), dump in zip(ranks.items(), parsed, strict=True):
            if isinstance(dump, Unreadable):
                problems.append(f"{file.name} {dump}")
                continue
            if (rival := taken.setdefault((rank, dump.is_pickle), file)) != file:
                raise UsageError(
                    f"{rival} and {file} are both dumps of rank {rank}; name the files of one job"
                )
            if dump.is_pickle or rank not in dumps:  # a rank may have written both, and JSON has no frames
                dump.keep_latest(max(share, room))
                room -= len(dump.entries)
                dumps[rank] = dump
    if len(problems) > _MOST_NAMED:
        problems[_MOST_NAMED:] = [f"{len(problems) - _MOST_NAMED} more could not be read"]
    if not dumps:
        raise HangproofError(f"no dump could be read: {'; '.join(problems)}")
    listed = {id(members): members for dump in dumps.values() for members in dump.members.values() if members}
    return Found(dumps, max([*ranks.values(), *map(max, listed.values())]) + 1, problems)


def _parsed(files: list[Path], share: int) -> Generator[Dump | Unreadable]:
    """Workers parse what they can. A file that they fail on is parsed here, slowly, to say what is wrong."""
    quick, careful = Parser(plain_data.load_when_confined, share), Parser(plain_data.load, share)
    if sum(map(_size, files)) < _BYTES_FOR_WORKERS:
        results: Generator[Dump | None] = (None for _ in files)
    else:
        results = workers.confined_map(lambda file: quick.parse(_content(file)), files)
    with contextlib.closing(results):
        for file, dump in zip(files, results, strict=True):
            try:
                yield dump or careful.parse(_content(file))
            except Unreadable as reason:
                yield Unreadable(*reason.args)  # without the traceback, which holds the file's content


def _size(file: Path) -> int:
    try:
        return os.path.getsize(file)
    except OSError:
        return 0


def _rank_of(file: Path) -> int:
    number = _RANK.search(file.name) or re.search(r"rank\D?(\d+)", f"{file.parent.name}/{file.name}")
    if number is None:
        if not _looks_like_one(file):
            raise UsageError(f"{file} is not a hangproof run folder, or a Flight Recorder dump")
        raise UsageError(f"cannot tell whose dump {file} is: end its name with the rank, as in trace_0")
    if int(number[1]) >= MAX_RANKS:
        raise UsageError(f"the name of {file} ends in {number[1]}, but ranks go up to {MAX_RANKS - 1}")
    return int(number[1])


def _family(file: Path) -> str:
    return re.sub(r"\d+", "0", file.name)


def _sample(file: Path) -> bytes:
    try:
        # Opening a named pipe, only to close it again, would end its writer.
        return plain_files.read(file, _SAMPLE_BYTES) if file.is_file() else b""
    except OSError:
        return b""


def _is_a_damaged_one(file: Path) -> bool:
    sample = _sample(file) if _RANK.search(file.name) else b""
    is_json = sample.startswith(b"{") and any(b'"%s"' % sign in sample for sign in _SIGNS)
    return is_json or sample.startswith((b"\x80", b"(dp0", b"}q"))


def _looks_like_one(file: Path) -> bool:
    sample = _sample(file)
    is_data = sample.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"\x80", b"{"))
    return is_data and sum(sign in sample for sign in _SIGNS) >= 1 + (b"version" not in sample)


def _content(file: Path) -> bytes:
    try:
        if os.path.getsize(file) > MAX_FILE_BYTES:
            raise Unreadable(f"is larger than {MAX_FILE_BYTES >> 20} MiB")
        return plain_files.read(file, MAX_FILE_BYTES)
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from None
