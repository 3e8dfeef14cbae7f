"""Find a job's dumps. A dump does not say whose it is: the rank is the number that ends its name."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hangproof.importers.flight_recorder.dump import MAX_RANKS, Dump, Parser
from hangproof.importers.flight_recorder.plain_data import Unreadable
from hangproof.ledger import plain_files
from hangproof.model.errors import HangproofError, UsageError

MAX_FILE_BYTES = 32 << 20
MAX_ENTRIES = 400_000  # of all ranks together
MAX_ENTRIES_OF_ONE = 10_000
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
    families = {_family(file) for file in numbered if _looks_like_one(file)}
    return [file for file in numbered if _family(file) in families]


def read(files: Sequence[Path]) -> Found:
    ranks = {file: _rank_of(file) for file in files}
    most = min(MAX_ENTRIES // len(set(ranks.values())), MAX_ENTRIES_OF_ONE)
    parser, problems = Parser(), []
    dumps: dict[int, Dump] = {}
    taken: dict[tuple[int, bool], Path] = {}
    for file, rank in ranks.items():
        try:
            data = _content(file)
            dump = parser.parse(data, most)
        except Unreadable as reason:
            problems.append(f"{file.name} {reason}")
            continue
        is_pickle = data.startswith(b"\x80")
        if (rival := taken.setdefault((rank, is_pickle), file)) != file:
            raise UsageError(f"{rival} and {file} are both dumps of rank {rank}; name the files of one job")
        if is_pickle or rank not in dumps:  # a rank may have written both, and JSON has no frames
            dumps[rank] = dump
    if len(problems) > _MOST_NAMED:
        problems[_MOST_NAMED:] = [f"{len(problems) - _MOST_NAMED} more could not be read"]
    if not dumps:
        raise HangproofError(f"no dump could be read: {'; '.join(problems)}")
    listed = {members for dump in dumps.values() for members in dump.members.values() if members}
    return Found(dumps, max([*ranks.values(), *map(max, listed)]) + 1, problems)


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


def _looks_like_one(file: Path) -> bool:
    try:
        sample = plain_files.read(file, _SAMPLE_BYTES)
    except OSError:
        return False
    is_data = sample.lstrip(b"\xef\xbb\xbf \t\r\n").startswith((b"\x80", b"{"))
    return is_data and sum(sign in sample for sign in _SIGNS) >= 1 + (b"version" not in sample)


def _content(file: Path) -> bytes:
    try:
        if os.path.getsize(file) > MAX_FILE_BYTES:
            raise Unreadable(f"is larger than {MAX_FILE_BYTES >> 20} MiB")
        return plain_files.read(file, MAX_FILE_BYTES)
    except OSError as error:
        raise Unreadable(f"cannot be read: {error.strerror}") from None
