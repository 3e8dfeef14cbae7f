"""Tell that ranks are getting on, from the ends of their ledgers. That costs a tenth of reading and judging them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from hangproof.ledger import records, ring
from hangproof.ledger.reader import Reader

_SIZE = records.RECORD.size
_AT_ONCE = 256  # records. A rank that writes more between two looks must be read before its ring wraps


class LedgerEnds:
    """What it says decides only when the ledgers are read, so a record that is half written does no harm."""

    def __init__(self, readers: Iterable[Reader]) -> None:
        self._positions: dict[int, int] = {}  # by descriptor
        with contextlib.ExitStack() as files:
            for reader in readers:
                fd = os.open(reader.stem + records.RECORDS, os.O_RDONLY | os.O_NONBLOCK)
                files.callback(os.close, fd)
                self._positions[fd] = reader.position
            self.close = files.pop_all().close

    def are_moving(self) -> bool:
        """Whether each rank has written since the last look, and not all of them wait now."""
        is_one_free = False
        for fd, position in self._positions.items():
            data = os.pread(fd, _AT_ONCE * _SIZE, position % records.CAPACITY * _SIZE)
            numbers = memoryview(data)[: len(data) // _SIZE * _SIZE].cast("Q")[:: _SIZE // 8]
            count = max(numbers, default=0) - position  # those from before the ring wrapped are lower
            if not 0 < count < len(numbers):
                return False
            self._positions[fd] = position + count
            is_one_free |= ring.kinds(data)[count - 1] != records.WAITING
        return is_one_free
