"""Read whole records out of a ring that its process may still be writing to."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from array import array

from hangproof.ledger.records import CAPACITY, RECORD

Record = tuple[int, int, int, int, int, int, int, float, int]
_SIZE = RECORD.size
_KIND_AT = 8


def read_after(path: str, position: int) -> bytes:
    """The consecutive records after that number or, if those were overwritten, the oldest that survive."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return b""
    try:
        first = _first_surviving(fd, position)
        # A record that was whole in one read is whole in the next, however the bytes were copied.
        data = _run_from(fd, first, CAPACITY)
        if data == os.pread(fd, len(data), (first - 1) % CAPACITY * _SIZE):
            return data
        return _run_from(fd, first, len(data) // _SIZE)
    except OSError:
        return b""
    finally:
        os.close(fd)


def shrink(path: str) -> None:
    """Cut off the unused part of a ring. Its process must be dead."""
    with contextlib.suppress(OSError):
        if (length := last_number(read_after(path, 0))) < CAPACITY:
            os.truncate(path, length * _SIZE)


def up_to(data: bytes, limit: int) -> bytes:
    return data[: max(limit + 1 - first_number(data), 0) * _SIZE]


def first_number(data: bytes) -> int:
    return int.from_bytes(data[:_KIND_AT], "little")


def last_number(data: bytes) -> int:
    return first_number(data[-_SIZE:])


def kinds(data: bytes) -> bytes:
    return data[_KIND_AT::_SIZE]


def _first_surviving(fd: int, position: int) -> int:
    wanted = position + 1
    if first_number(os.pread(fd, _SIZE, position % CAPACITY * _SIZE)) <= wanted:
        return wanted
    pairs = zip(*_numbers(os.pread(fd, CAPACITY * _SIZE, 0)), strict=True)
    newest = max((number for number, again in pairs if number & 0xFFFFFFFF == again), default=0)
    return max(wanted, min(newest, 1 << 62) - CAPACITY * 7 // 8)  # leave a live writer some room


def _run_from(fd: int, number: int, limit: int) -> bytes:
    parts, end, chunk = [], number + limit, 32
    while number < end:
        place, chunk = (number - 1) % CAPACITY, chunk * 8
        wanted = min(chunk, CAPACITY - place, end - number)
        data = os.pread(fd, wanted * _SIZE, place * _SIZE)
        whole = _count_whole(data, number)
        parts.append(data[: whole * _SIZE])
        number += whole
        if whole < wanted:
            break
    return b"".join(parts)


def _count_whole(data: bytes, first: int) -> int:
    numbers, again = _numbers(data)
    expected = range(first, first + len(numbers))
    longer = range(first, first + (len(numbers) | 255))  # so that rings of about one length share the answer
    if longer.stop <= 1 << 32 and [numbers, again] == [each[: len(numbers)] for each in _counting(longer)]:
        return len(numbers)
    triples = zip(expected, numbers, again, strict=True)
    return next(
        (n - first for n, number, low in triples if number != n or low != n & 0xFFFFFFFF), len(numbers)
    )


@functools.lru_cache(maxsize=8)
def _counting(numbers: range) -> tuple[array[int], array[int]]:
    """What `_numbers` gives for whole records. Most ranks' rings are read in the same pieces."""
    return array("Q", numbers), array("I", numbers)


def _numbers(data: bytes) -> tuple[array[int], array[int]]:
    """The first and the last field of each record."""
    data = data[: len(data) - len(data) % _SIZE]
    columns = array("Q", data)[:: _SIZE // 8], array("I", data)[_SIZE // 4 - 1 :: _SIZE // 4]
    if sys.byteorder == "big":
        for column in columns:
            column.byteswap()
    return columns
