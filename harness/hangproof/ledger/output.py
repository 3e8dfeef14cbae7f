"""The file that has the end of what a watched rank printed: the number of bytes so far, and a ring of the latest."""

from __future__ import annotations

import mmap
import os
import struct

SUFFIX = ".output"
SIZE = 32 << 10
_TOTAL = struct.Struct("<Q")


class OutputWriter:
    def __init__(self, stem: str) -> None:
        fd = os.open(stem + SUFFIX, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            # Touching an unallocated page on a full disk would kill the job.
            os.posix_fallocate(fd, 0, _TOTAL.size + SIZE)
            self._file = mmap.mmap(fd, _TOTAL.size + SIZE)
        finally:
            os.close(fd)

    def write(self, text: str) -> None:
        data = text[-SIZE:].encode("utf-8", "replace")[-SIZE:]
        (total,) = _TOTAL.unpack_from(self._file)  # from the file, as forked children write too
        _TOTAL.pack_into(self._file, 0, total + len(data))
        start = _TOTAL.size + total % SIZE
        first, rest = data[: _TOTAL.size + SIZE - start], data[_TOTAL.size + SIZE - start :]
        self._file[start : start + len(first)] = first
        self._file[_TOTAL.size : _TOTAL.size + len(rest)] = rest


def decode(content: bytes) -> tuple[bytes, bool]:
    """The output in order, and whether that is all of it."""
    if len(content) != _TOTAL.size + SIZE:
        return b"", True
    (total,), ring = _TOTAL.unpack_from(content), content[_TOTAL.size :]
    return (ring[:total], True) if total < SIZE else (ring[total % SIZE :] + ring[: total % SIZE], False)
