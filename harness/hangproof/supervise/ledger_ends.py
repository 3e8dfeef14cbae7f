"""Tell that ranks are getting on, from the ends of their ledgers. That costs a tenth of reading and judging them."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable

from hangproof.ledger import records
from hangproof.ledger.reader import Reader

_SIZE = records.RECORD.size
_AT_ONCE = 256  # records. A rank that writes more between two looks must be read before its ring wraps


class LedgerEnds:
    """What it says decides only when the ledgers are read, so a record that is half written does no harm."""

    def __init__(self, readers: Iterable[Reader]) -> None:
        self.all_wait = False
        self._positions: dict[int, int] = {}  # by descriptor
        with contextlib.ExitStack() as files:
            for reader in readers:
                fd = os.open(reader.stem + records.RECORDS, os.O_RDONLY | os.O_NONBLOCK)
                files.callback(os.close, fd)
                self._positions[fd] = reader.position
            self.close = files.pop_all().close

    def have_moved(self) -> bool:
        """Whether each rank's main thread has written since the last look. This also sets `all_wait`."""
        self.all_wait = True
        for fd, position in self._positions.items():
            data = os.pread(fd, _AT_ONCE * _SIZE, position % records.CAPACITY * _SIZE)
            number = position
            has_main_moved = is_waiting = False
            for found, kind, thread, *_ in records.RECORD.iter_unpack(data[: len(data) // _SIZE * _SIZE]):
                if found != number + 1:
                    break
                number = found
                if not thread:
                    has_main_moved, is_waiting = True, kind == records.WAITING
            else:
                return False
            if not has_main_moved:
                return False
            self._positions[fd] = number
            self.all_wait &= is_waiting
        return True
