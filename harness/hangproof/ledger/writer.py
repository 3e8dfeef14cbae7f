"""One process's ledger: a ring of fixed-size records, and the definitions that they refer to."""

from __future__ import annotations

import contextlib
import itertools
import json
import mmap
import os
from time import time
from typing import Any

from hangproof.ledger import records
from hangproof.ledger.records import CAPACITY, RECORD

_CHUNK = 2048  # records reserved at a time
_SIZE = RECORD.size
_pack = RECORD.pack_into


class Writer:
    """Records go straight to a shared mapping, so SIGKILL loses none of them."""

    # Those that the compiled recorder reads for every call.
    __slots__ = ("__dict__", "_reserved", "_written")

    def __init__(self, stem: str, header: dict[str, Any], written: int = 0, defined: int = 0) -> None:
        """To write on in an existing ledger, give its numbers of records and of definitions."""
        self.stem = stem
        self._written = written
        self._reserved = written - written % _CHUNK
        self._definition_ids = itertools.count(defined + 1)
        self._definition_bytes = 0
        self._definitions = os.open(stem + records.DEFINITIONS, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self._fd = os.open(
            stem + records.RECORDS, os.O_RDWR | (0 if defined else os.O_CREAT | os.O_EXCL), 0o666
        )
        os.ftruncate(self._fd, CAPACITY * _SIZE)
        self._ring = mmap.mmap(self._fd, CAPACITY * _SIZE)
        self.define("process", **header)

    @property
    def length(self) -> int:
        return self._written

    def write(
        self, kind: int, thread: int = 0, site: int = 0, detail: int = 0, index: int = 0, count: int = 0
    ) -> int:
        """Append a record and return its number."""
        while self._written >= self._reserved:
            self._reserve()
        now = time() if site or detail else 0.0  # only calls and exceptions need it
        # No call comes between taking a number and filling its place, so no other thread or signal does.
        position = self._written
        self._written = number = position + 1
        offset = position % CAPACITY * _SIZE
        _pack(self._ring, offset, number, kind, thread, site, detail, index, count, now, number & 0xFFFFFFFF)
        return number

    def define(self, kind: str, **fields: Any) -> int:
        """Store something of variable size and return the id by which records name it."""
        definition_id = next(self._definition_ids)
        line = json.dumps({"id": definition_id, "kind": kind, **fields}).encode() + b"\n"
        self._definition_bytes += len(line)
        if self._definition_bytes > records.MAX_DEFINITION_BYTES and kind != "gap":
            raise OSError("too many distinct call sites and exceptions")
        if os.write(self._definitions, line) < len(line):
            raise OSError("the disk is full")
        return definition_id

    def close(self) -> None:
        with contextlib.suppress(OSError):
            os.close(self._definitions)
            os.close(self._fd)

    def _reserve(self) -> None:
        # Touching an unallocated page on a full disk would kill the job with SIGBUS.
        start = self._reserved
        if start < CAPACITY:
            os.posix_fallocate(self._fd, start * _SIZE, _CHUNK * _SIZE)
        self._reserved = max(self._reserved, start + _CHUNK)


def note_abort(stem: str) -> None:
    """For the supervisor of a rank that has died of SIGABRT. The time tells whether a watchdog did it."""
    line = json.dumps({"id": -1, "kind": "aborted", "time": time()}).encode() + b"\n"
    if os.path.exists(stem + records.DEFINITIONS):
        with contextlib.suppress(OSError), open(stem + records.DEFINITIONS, "ab") as file:
            file.write(line)
