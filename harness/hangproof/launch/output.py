"""Keep each rank's output, and show it as it comes."""

from __future__ import annotations

import codecs
import contextlib
import os
import select
import sys
import threading
import time
from pathlib import Path

_PARTIAL_LINE_SECONDS = 0.1
_QUIET_SECONDS = 1.0  # delays the end only if a process that is not the job's holds one of its pipes


class _Stream:
    """One rank's stdout or stderr. It is shown in whole lines, so that ranks do not garble each other."""

    def __init__(self, rank: int | None, name: str, log: Path, echo: bool) -> None:
        self.name, self.rank, self.echo = name, rank, echo
        self.log = log.open("ab", buffering=0)
        self.held = b""
        self.held_since = 0.0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._at_line_start = True

    def take(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # a full disk must not stop the job
            self.log.write(data)
        if self.echo:
            self.held_since = self.held_since if self.held else time.monotonic()
            self.held += data
            self.show(self.held.rfind(b"\n") + 1)

    def show(self, length: int) -> None:
        data, self.held = self.held[:length], self.held[length:]
        if not data:
            return
        self.held_since = time.monotonic()
        target = getattr(sys, self.name)
        try:
            # A program that reads our output gets the job's own bytes.
            if self.rank is not None and target.isatty():
                data = self._labelled(data)
            if hasattr(target, "buffer"):
                target.buffer.write(data)
            else:
                target.write(self._decoder.decode(data))
            target.flush()
        except (OSError, ValueError, AttributeError):
            self.echo = False

    def _labelled(self, data: bytes) -> bytes:
        parts = []
        for line in data.splitlines(keepends=True):
            parts += [f"[{self.rank}] ".encode() if self._at_line_start and line.strip() else b"", line]
            self._at_line_start = line.endswith((b"\n", b"\r"))
        return b"".join(parts)


class OutputPump:
    """It has a thread of its own, so that a reader who stops reading does not stop the supervisor."""

    def __init__(self, echo: bool) -> None:
        self._echo = echo
        self._streams: dict[int, _Stream] = {}
        self._finishing = False
        self._thread = threading.Thread(target=self._pump, name="hangproof-output", daemon=True)

    def open(self, rank: int | None, name: str, log: Path) -> int:
        """Return the end that the rank writes to. The caller closes it."""
        stream = _Stream(rank, name, log, self._echo)
        ours, theirs = os.pipe()
        self._streams[ours] = stream
        return theirs

    def start(self) -> None:
        self._thread.start()

    def finish(self) -> None:
        """Call it once the writers are dead."""
        self._finishing = True
        if self._thread.ident is None:
            self._pump()
        else:
            self._thread.join()

    def _pump(self) -> None:
        poller = select.poll()
        for fd in self._streams:
            poller.register(fd, select.POLLIN)
        while self._streams:
            finishing = self._finishing
            is_due = finishing or any(stream.held for stream in self._streams.values())
            seconds = _PARTIAL_LINE_SECONDS if is_due else _QUIET_SECONDS
            ready = [fd for fd, _ in poller.poll(seconds * 1000)]
            for fd, stream in list(self._streams.items()):
                data = os.read(fd, 1 << 16) if fd in ready else None
                if data:
                    stream.take(data)
                ended = data == b"" or (data is None and finishing)
                if ended or time.monotonic() - stream.held_since >= _PARTIAL_LINE_SECONDS:
                    stream.show(len(stream.held))
                if ended:
                    poller.unregister(fd)
                    os.close(fd)
                    self._streams.pop(fd).log.close()
