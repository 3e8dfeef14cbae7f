"""Cut a dump's older entries out of its bytes, as loading them would take most of the time.

Entries are found by the bytes that start them. A wrong cut gives data that does not load, and the caller then
loads the whole. A pickle that Python wrote numbers every list and dict in it, and is left as it is.
"""

from __future__ import annotations

import pickle
import re
from collections.abc import Iterator

from hangproof.importers.flight_recorder.plain_data import is_json

_PUT = rb"(q.|r....)"  # gives a number to the value before it
_FIRST_IN_PICKLE = re.compile(rb"entries(?:q.|r....)\]\(\}\(X.\0\0\0(?:frames|record_id)" + _PUT, re.DOTALL)
_RETIRED_IN_PICKLE = re.compile(rb"X\x07\0\0\0retired" + _PUT, re.DOTALL)
_FIRST_IN_JSON = re.compile(rb'"entries":\s*\[\s*(\{\s*"\w+":)')
_RETIRED_IN_JSON = re.compile(rb'"retired":\s*')
_MOST_SEARCHES = 20_000


def shortened(data: bytes, latest: int) -> bytes:
    """A dump with its first entry, its `latest` ones, and a few between them.

    Those define values that later ones refer to; or, if the latest have all been retired, they have not.
    """
    if is_json(data):
        first, retired = _FIRST_IN_JSON.search(data), _RETIRED_IN_JSON.search(data)
        if not first or not retired:
            return data
        start, unretired = first[1], retired[0] + b"false"
    else:
        first, retired = _FIRST_IN_PICKLE.search(data, 0, 1 << 20), _RETIRED_IN_PICKLE.search(data)
        if not first or not retired:
            return data
        start = pickle.SETITEMS + pickle.EMPTY_DICT + pickle.MARK + _get(first[1])
        unretired = _get(retired[1]) + pickle.NEWFALSE

    head, tail = data.find(start, first.end()), len(data)
    for _ in range(latest):
        if (tail := data.rfind(start, 0, tail)) <= head:
            return data
    wanted = [] if is_json(data) else list(_definitions(data, first, tail))
    if data.find(unretired, tail) < 0:
        for at in _occurrences(data, unretired, head, tail):
            wanted += [at, data.find(start, at) + len(start)]  # the next entry may end its batch

    parts, done = [data[:head]], head
    for at in sorted(wanted):
        if done <= at < tail:
            begin = max(data.rfind(start, done, at + len(start)), done)
            done = data.find(start, begin + 1)
            parts.append(data[begin:done])
    return b"".join([*parts, data[tail:]])


def _definitions(data: bytes, first: re.Match[bytes], end: int) -> Iterator[int]:
    """Where a pickle may give a number to a value. torch numbers them in order."""
    at, lowest = first.start(1), int.from_bytes(first[1][1:], "little")
    for number in range(lowest, lowest + _MOST_SEARCHES):
        following = data.find(_put(number + 1), at, end)
        yield at
        if number < 256:  # two bytes, which may also be part of a number: the first place may be wrong
            yield from _occurrences(data, _put(number), at + 1, end if following < 0 else following)
        if following < 0:
            return
        at = following


def _occurrences(data: bytes, part: bytes, start: int, end: int) -> Iterator[int]:
    for _ in range(_MOST_SEARCHES):
        if (start := data.find(part, start, end)) < 0:
            return
        yield start
        start += 1


def _put(number: int) -> bytes:
    return (
        pickle.BINPUT + bytes([number]) if number < 256 else pickle.LONG_BINPUT + number.to_bytes(4, "little")
    )


def _get(put: bytes) -> bytes:
    return (pickle.BINGET if put.startswith(pickle.BINPUT) else pickle.LONG_BINGET) + put[1:]
