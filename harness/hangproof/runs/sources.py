"""The source lines that a report needs, kept with the run so that it can be read without the files."""

from __future__ import annotations

import contextlib
import os
import time
import tokenize
from collections.abc import Iterable
from typing import Any

from hangproof.ledger.reader import Reader
from hangproof.model.frames import Frame
from hangproof.model.source import Block
from hangproof.runs.folder import SOURCES, RunFolder
from hangproof.source.blocks import blocks_around
from hangproof.source.operands import operand_at

_MAX_FILE_BYTES = 4 << 20
_SAVE_SECONDS = 1.0  # so a short run pays nothing
_FRAMES_AT_ONCE = 100


class SourceStore:
    """Answers from what was stored, then from the files that it has been told to read, and keeps each answer.

    Only `read_files` opens a file, so the judge does no I/O when it asks.
    """

    def __init__(self, foreign: bool = False) -> None:
        self._foreign = foreign  # the record may come from anywhere, and name any file
        self._files: dict[str, str | None] = {}
        self._text: dict[tuple[str, int], str] = {}
        self._blocks: dict[tuple[str, int], tuple[Block, ...]] = {}
        self._operands: dict[tuple[str, int], str] = {}

    def add(self, stored: Iterable[dict[str, Any]]) -> None:
        """Take in what `as_json` gave."""
        for entry in stored:
            place = (str(entry["file"]), int(entry["line"]))
            if "text" in entry:
                self._text[place] = str(entry["text"])
            if "operand" in entry:
                self._operands[place] = str(entry["operand"])
            if "blocks" in entry:
                self._blocks[place] = tuple(_block(*block) for block in entry["blocks"])

    def read_files(self, files: Iterable[str]) -> None:
        """Read each file once, as soon as a stack names it: the user may edit it while the job runs."""
        for file in set(files) - self._files.keys():
            self._files[file] = None
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                is_source = file.endswith(".py") or not self._foreign
                if is_source and os.path.isfile(file) and os.path.getsize(file) <= _MAX_FILE_BYTES:
                    with tokenize.open(file) as source:
                        content = source.read()
                    self._files[file] = content if self._is_unchanged(file, content) else None

    def blocks(self, frame: Frame) -> tuple[Block, ...]:
        place = (frame.file, frame.line)
        if place not in self._blocks and (source := self._files.get(frame.file)) is not None:
            self._blocks[place] = blocks_around(source, frame.line)
        return self._blocks.get(place, ())

    def operand(self, frame: Frame) -> str:
        place = (frame.file, frame.line)
        if place not in self._operands and (source := self._files.get(frame.file)):
            self._operands[place] = operand_at(source, frame.line)
        return self._operands.get(place, "")

    def text(self, file: str, line: int) -> str | None:
        if (file, line) not in self._text and (source := self._files.get(file)):
            lines = source.split("\n")
            if 0 < line <= len(lines):
                self._text[file, line] = lines[line - 1]
        return self._text.get((file, line))

    def keep(self, frames: Iterable[Frame], operands: bool = True) -> None:
        """Look up all that a report could need of these frames, for when the files are gone."""
        for frame in frames:
            self.blocks(frame)
            if not frame.library:
                self.text(frame.file, frame.line - 1)
                self.text(frame.file, frame.line)
                if operands:
                    self.operand(frame)

    def as_json(self) -> list[dict[str, Any]]:
        return [
            *({"file": file, "line": line, "text": text} for (file, line), text in self._text.items()),
            *({"file": file, "line": line, "blocks": found} for (file, line), found in self._blocks.items()),
            *({"file": file, "line": line, "operand": name} for (file, line), name in self._operands.items()),
        ]

    def _is_unchanged(self, file: str, content: str) -> bool:
        """Whether the file still has the stored lines. One that was edited since the run says nothing about it."""
        stored = {line: text for (name, line), text in self._text.items() if name == file}
        lines = content.split("\n") if stored else []
        return all(lines[line - 1 : line] == [text] for line, text in stored.items())


class SourceSaver:
    """Saves the user's source lines while the job runs. A supervisor that gets SIGKILL has no other chance."""

    def __init__(self, folder: RunFolder, sources: SourceStore) -> None:
        self._folder, self._sources = folder, sources
        self._kept: set[Frame] = set()
        self._due = time.monotonic() + _SAVE_SECONDS

    def update(self, readers: Iterable[Reader]) -> None:
        if (started := time.monotonic()) < self._due:
            return
        frames = {frame for reader in readers for frame in reader.frames() if not frame.library}
        fresh = sorted(frames - self._kept)[:_FRAMES_AT_ONCE]
        self._kept.update(fresh)
        self._sources.keep(fresh, operands=False)
        with contextlib.suppress(OSError):  # a full disk must not stop the job
            os.utime(self._folder.path)  # which tells pruning that the run is alive
            if fresh:
                self._folder.write(SOURCES, self._sources.as_json())
        now = time.monotonic()
        self._due = now + max(_SAVE_SECONDS, 50 * (now - started))  # at most 2% of the time


def _block(kind: Any, header: Any, first: Any, last: Any, *flags: Any) -> Block:
    return Block(kind, int(header), int(first), int(last), *flags)
