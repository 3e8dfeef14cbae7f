"""Let the ranks of a test compare a few words. A collective or the store would show in the test's own record."""

from __future__ import annotations

import contextlib
import math
from os import readlink, symlink  # now, as a test may mock them
from pathlib import Path
from time import monotonic, sleep

_LONGEST_PAUSE = 0.02


class Peers:
    """Each value is the target of a link, which appears whole or not at all."""

    def __init__(self, folder: Path, rank: int, world_size: int) -> None:
        self._folder, self._rank, self._world_size = folder, rank, world_size

    def gather(self, name: str, value: str, seconds: float = math.inf) -> list[str] | None:
        """Every rank's value, or None if one does not come in time."""
        if self._world_size == 1:
            return [value]
        self.first(f"{name}-{self._rank}", value)
        values: list[str] = []
        started = monotonic()
        while len(values) < self._world_size:
            try:
                values.append(readlink(f"{self._folder}/{name}-{len(values)}"))
            except FileNotFoundError:
                if (waited := monotonic() - started) > seconds:
                    return None
                sleep(min(0.0002 + waited / 10, _LONGEST_PAUSE))
        return values

    def first(self, name: str, value: str) -> str:
        """The value of the rank that was the first to give one."""
        if self._world_size == 1:
            return value
        with contextlib.suppress(FileExistsError):
            symlink(value, f"{self._folder}/{name}")
        return readlink(f"{self._folder}/{name}")
