"""The file of a rank's turns: a ring of text lines, which nobody reads until there is something to explain.

A line is `number position way values`: it counts from 1, has the ledger's length, the id of a `way` definition,
and perhaps a JSON object.
"""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import re
from collections.abc import Mapping
from typing import Any

from hangproof.model.frames import Frame
from hangproof.model.paths import Turn, Value, Way

SUFFIX = ".paths"
SIZE = 512 << 10
_LINE = re.compile(rb"(\d{1,18}) (\d{1,18}) (\d{1,18}) (\{[^\n\0]*\})?\n")


class PathWriter:
    __slots__ = ("_last", "_offset", "_ring", "count")  # for the compiled recorder

    def __init__(self, stem: str) -> None:
        fd = os.open(stem + SUFFIX, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            os.posix_fallocate(fd, 0, SIZE)  # touching an unallocated page on a full disk would kill the job
            self._ring = mmap.mmap(fd, SIZE)
        finally:
            os.close(fd)
        self.count, self._last, self._offset = 0, b"", 0

    def write(self, position: int, way: int, values: str) -> None:
        self._last = f"{way} {values}\n".encode()
        self.write_again(position)

    def write_again(self, position: int) -> None:
        """Another turn with the way and the values of the last."""
        self.count += 1
        line = b"%d %d %b" % (self.count, position, self._last)
        length = len(line)
        if self._offset + length > SIZE:
            self._ring[self._offset :] = bytes(SIZE - self._offset)
            self._offset = 0
        # No call comes between these, so no signal handler does.
        self._ring[self._offset : self._offset + length] = line
        self._offset += length


def decode_way(entry: Mapping[str, Any]) -> Turn:
    """The first turn on a way, from its definition."""
    frame = Frame(str(entry["file"]), int(entry["line"]), str(entry["function"]))
    way = Way(frame, str(entry["of"]), bool(entry["taken"]), bool(entry["changes_data"]))
    return Turn(int(entry["number"]), int(entry["position"]), way, _values(entry["values"]))


def decode(data: bytes, ways: Mapping[int, Way]) -> tuple[list[Turn], bool]:
    """The turns that survive, oldest first, and whether those are all."""
    written = data.rstrip(b"\0")  # most of the file may be unused, and slow to search
    found = ((int(match[1]), match) for match in _LINE.finditer(written) if _starts_a_line(match))
    lines = sorted(found, key=lambda line: line[0])
    # The line that the newest has overwritten in part has lost digits, and so is not one of these.
    start = len(lines) - 1
    while start > 0 and lines[start - 1][0] == lines[start][0] - 1:
        start -= 1
    turns, decoded = [], dict[bytes | None, Mapping[str, Value]]({None: {}})
    for number, match in lines[max(start, 0) :]:
        if match[4] not in decoded:
            decoded[match[4]] = _values(match[4])
        if way := ways.get(int(match[3])):
            turns.append(Turn(number, int(match[2]), way, decoded[match[4]]))
    return turns, bool(lines) and lines[start][0] == 1


def shrink(stem: str) -> None:
    """Cut off the unused part. Its process must be dead."""
    with contextlib.suppress(OSError), open(stem + SUFFIX, "r+b") as file:
        file.truncate(file.read(SIZE).rfind(b"\n") + 1)


def _starts_a_line(match: re.Match[bytes]) -> bool:
    return match.start() == 0 or match.string[match.start() - 1] == ord("\n")


def _values(text: bytes | str) -> dict[str, Value]:
    try:
        return {name: value for name, value in json.loads(text or "{}").items() if _is_a_value(value)}
    except (ValueError, AttributeError, RecursionError):
        return {}


def _is_a_value(value: object) -> bool:
    match value:
        case {"length": int()} | None | int() | float():
            return True
        case {"shape": [*items]} | {"keys": [*items]}:
            return all(isinstance(item, int | str) for item in items)
        case _:
            return False
