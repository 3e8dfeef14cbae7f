"""Read whole records out of a ring that its process may still be writing to."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from array import array
from collections.abc import Iterator
from typing import Literal

from hangproof.ledger.records import CAPACITY, RECORD

Record = tuple[int, int, int, int, int, int, int, float, int]
_SIZE = RECORD.size
_KIND_AT = 8
_LOW_BITS = 0xFFFFFFFF
_PIECE = 1024  # records to read at once. Much more, and each read would get fresh memory from the kernel


def read_after(path: str, position: int) -> bytes:
    """The consecutive records after that number or, if those were overwritten, the oldest that survive."""
    try:
        fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError:
        return b""
    try:
        return b"".join(_pieces_from(fd, _first_surviving(fd, position)))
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


def is_zero(data: bytes, offset: int, size: int) -> bool:
    """Whether one field of every record is. This is much quicker than making its `column`."""
    return not any(data[at::_SIZE].strip(b"\0") for at in range(offset, offset + size))


def column(data: bytes, offset: int, code: Literal["H", "I", "q", "Q"]) -> array[int]:
    """One field of every record."""
    size = array(code).itemsize
    words = array(code)
    words.frombytes(memoryview(data)[offset : len(data) - _SIZE + offset + size] if data else b"")
    words = words[:: _SIZE // size]
    if sys.byteorder == "big":
        words.byteswap()
    return words


def _first_surviving(fd: int, position: int) -> int:
    wanted = position + 1
    if first_number(os.pread(fd, _SIZE, position % CAPACITY * _SIZE)) <= wanted:
        return wanted
    pairs = zip(*_numbers(os.pread(fd, CAPACITY * _SIZE, 0)), strict=True)
    newest = max((number for number, again in pairs if number & _LOW_BITS == again), default=0)
    return max(wanted, min(newest, 1 << 62) - CAPACITY * 7 // 8)  # leave a live writer some room


def _pieces_from(fd: int, number: int) -> Iterator[bytes]:
    """The whole records from this one on. The first piece is small, as most reads of a live ring find few."""
    end, wanted = number + CAPACITY, _PIECE // 8
    while number < end:
        place = (number - 1) % CAPACITY
        wanted = min(wanted, CAPACITY - place, end - number)
        seen = _whole(os.pread(fd, wanted * _SIZE, place * _SIZE), number)
        # A record that was whole in one read is whole in the next, however the bytes were copied.
        again = os.pread(fd, len(seen), place * _SIZE)
        piece = seen if again == seen else _whole(again, number)
        yield piece
        if len(piece) < wanted * _SIZE:
            return
        number, wanted = number + wanted, _PIECE


def _whole(data: bytes, first: int) -> bytes:
    """As many records as are whole, and count up from `first`."""
    numbers, again = _numbers(data)
    count = len(numbers)
    if not (count and numbers[-1] == first + count - 1 and (numbers, again) == _counting(first, count)):
        pairs = enumerate(zip(numbers, again, strict=True), first)
        count = next((n - first for n, pair in pairs if pair != (n, n & _LOW_BITS)), count)
    return data[: count * _SIZE]


@functools.lru_cache(maxsize=CAPACITY // _PIECE)
def _counting(first: int, count: int) -> tuple[array[int], array[int]]:
    """What `_numbers` gives for whole records. Most ranks' rings are read in the same pieces."""
    numbers = range(first, first + count)
    return array("Q", numbers), array("I", [number & _LOW_BITS for number in numbers])


def _numbers(data: bytes) -> tuple[array[int], array[int]]:
    """The first and the last field of each record."""
    data = data[: len(data) - len(data) % _SIZE]
    return column(data, 0, "Q"), column(data, _SIZE - 4, "I")
