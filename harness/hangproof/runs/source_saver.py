"""Keep the user's source lines while the job runs. A supervisor that gets SIGKILL has no other chance."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterable

from hangproof.ledger.reader import Reader
from hangproof.model.frames import Frame
from hangproof.runs.folder import SOURCES, RunFolder
from hangproof.runs.sources import SourceStore

_SECONDS = 1.0  # so a short run pays nothing
_FRAMES_AT_ONCE = 100


class Checkpoint:
    def __init__(self, folder: RunFolder, sources: SourceStore) -> None:
        self._folder, self._sources = folder, sources
        self._kept: set[Frame] = set()
        self._due = time.monotonic() + _SECONDS

    def update(self, readers: Iterable[Reader]) -> None:
        if (started := time.monotonic()) < self._due:
            return
        frames = {frame for reader in readers for frame in reader.frames() if not frame.library}
        fresh = sorted(frames - self._kept)[:_FRAMES_AT_ONCE]
        self._kept.update(fresh)
        for frame in fresh:
            self._sources.blocks(frame)
            self._sources.text(frame.file, frame.line - 1)
            self._sources.text(frame.file, frame.line)
        with contextlib.suppress(OSError):  # a full disk must not stop the job
            os.utime(self._folder.path)  # which tells pruning that the run is alive
            if fresh:
                self._folder.write(SOURCES, self._sources.as_json())
        now = time.monotonic()
        self._due = now + max(_SECONDS, 50 * (now - started))
