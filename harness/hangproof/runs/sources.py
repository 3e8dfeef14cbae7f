"""The source lines that a report needs, kept with the run so that it can be read without the files."""

from __future__ import annotations

import os
import tokenize
from collections.abc import Iterable
from typing import Any

from hangproof.model.frames import Frame
from hangproof.model.source import Block
from hangproof.source.blocks import blocks_around
from hangproof.source.operands import operand_at

_MAX_FILE_BYTES = 4 << 20


class SourceStore:
    """Answers from what was stored, then from this machine's files, and remembers each answer."""

    def __init__(self, stored: Iterable[dict[str, Any]] = (), foreign: bool = False) -> None:
        """A `foreign` record may come from anywhere, and name any file."""
        self.foreign = foreign
        self._files: dict[str, str | None] = {}
        self._text: dict[tuple[str, int], str] = {}
        self._blocks: dict[tuple[str, int], tuple[Block, ...]] = {}
        self._operands: dict[tuple[str, int], str] = {}
        self.add(stored)

    def add(self, stored: Iterable[dict[str, Any]]) -> None:
        for entry in stored:
            place = (str(entry["file"]), int(entry["line"]))
            if "text" in entry:
                self._text[place] = str(entry["text"])
            if "operand" in entry:
                self._operands[place] = str(entry["operand"])
            if "blocks" in entry:
                self._blocks[place] = tuple(_block(*block) for block in entry["blocks"])

    def snapshot(self, file: str) -> str | None:
        """Read a file now: the user may edit it while the job runs."""
        if file not in self._files:
            self._files[file] = None
            try:
                readable = file.endswith(".py") or not self.foreign
                if readable and os.path.isfile(file) and os.path.getsize(file) <= _MAX_FILE_BYTES:
                    with tokenize.open(file) as source:
                        content = source.read()
                    self._files[file] = content if self._agrees(file, content) else None
            except (OSError, SyntaxError, ValueError):
                pass
        return self._files[file]

    def _agrees(self, file: str, content: str) -> bool:
        """A file that has been edited since the run says nothing about it."""
        lines = content.split("\n")
        return all(lines[n - 1 : n] == [text] for (name, n), text in self._text.items() if name == file)

    def blocks(self, frame: Frame) -> tuple[Block, ...]:
        place = (frame.file, frame.line)
        if place not in self._blocks:
            source = self.snapshot(frame.file)
            if source is None:
                return ()
            self._blocks[place] = blocks_around(source, frame.line)
        return self._blocks[place]

    def operand(self, frame: Frame) -> str:
        place = (frame.file, frame.line)
        if place not in self._operands and (source := self.snapshot(frame.file)):
            self._operands[place] = operand_at(source, frame.line)
        return self._operands.get(place, "")

    def text(self, file: str, line: int) -> str | None:
        if (file, line) not in self._text:
            source = self.snapshot(file)
            lines = source.split("\n") if source else []
            if not 0 < line <= len(lines):
                return None
            self._text[file, line] = lines[line - 1]
        return self._text[file, line]

    def keep(self, frames: Iterable[Frame]) -> None:
        """Remember all that a report could need of these, for when the files are gone."""
        for frame in frames:
            self.blocks(frame)
            if not frame.library:
                self.operand(frame)
                self.text(frame.file, frame.line - 1)
                self.text(frame.file, frame.line)

    def as_json(self) -> list[dict[str, Any]]:
        return [
            *({"file": file, "line": line, "text": text} for (file, line), text in self._text.items()),
            *({"file": file, "line": line, "blocks": found} for (file, line), found in self._blocks.items()),
            *({"file": file, "line": line, "operand": name} for (file, line), name in self._operands.items()),
        ]


def _block(kind: Any, header: Any, first: Any, last: Any, *flags: Any) -> Block:
    return Block(kind, int(header), int(first), int(last), *flags)
