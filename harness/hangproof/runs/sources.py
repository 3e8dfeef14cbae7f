"""The source lines that a report needs, kept with the run so that it can be read without the files."""

from __future__ import annotations

import contextlib
import math
import os
import time
import tokenize
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from hangproof.ledger.reader import Reader
from hangproof.model.frames import Frame
from hangproof.model.source import Block, Control, Function
from hangproof.runs.folder import SOURCES, RunFolder
from hangproof.source.blocks import blocks_around
from hangproof.source.controls import controls_of
from hangproof.source.functions import function_at
from hangproof.source.operands import operand_at
from hangproof.source.syntax import parse, spans

_MAX_FILE_BYTES = 4 << 20
_SAVE_SECONDS = 1.0  # so a short run pays nothing
_FRAMES_AT_ONCE = 100
_KEPT_CONTROLS = 8  # with their text
Facts = TypeVar("Facts", Control, Function)


class SourceStore:
    """Answers from what was stored, then from the files that it has been told to read, and keeps each answer.

    Only `read_files` and `edited` look at a file, so the judge does no I/O when it asks.
    """

    def __init__(self, foreign: bool = False) -> None:
        self._foreign = foreign  # the record may come from anywhere, and name any file
        self._started = math.inf if foreign else time.time()
        self._files: dict[str, str | None] = {}
        self._modified: dict[str, float] = {}  # as of when each was read
        self._edited: dict[str, bool] = {}  # since the job started; and whether it was read before that
        self._text: dict[tuple[str, int], str] = {}
        self._blocks: dict[tuple[str, int], tuple[Block, ...]] = {}
        self._operands: dict[tuple[str, int], str] = {}
        self._controls: dict[tuple[str, int], tuple[Control, ...]] = {}
        self._functions: dict[tuple[str, int], Function] = {}

    def add(self, stored: Iterable[dict[str, Any]]) -> None:
        """Take in what `as_json` gave."""
        for entry in stored:
            place = (str(entry["file"]), int(entry["line"]))
            if "text" in entry:
                self._text[place] = str(entry["text"])
            if "edited" in entry:
                self._edited[place[0]] = bool(entry["edited"])
            if "operand" in entry:
                self._operands[place] = str(entry["operand"])
            if "blocks" in entry:
                self._blocks[place] = tuple(_block(*block) for block in entry["blocks"])
            if "controls" in entry:
                self._controls[place] = tuple(
                    _typed(Control("branch", 0, False), c) for c in entry["controls"]
                )
            if "function" in entry:
                self._functions[place] = _typed(Function(), entry["function"])

    def read_files(self, files: Iterable[str]) -> None:
        """Read each file once, as soon as a stack names it: the user may edit it while the job runs."""
        for file in set(files) - self._files.keys():
            self._files[file] = None
            with contextlib.suppress(OSError, SyntaxError, ValueError):
                is_source = file.endswith(".py") or not self._foreign
                if is_source and os.path.isfile(file) and os.path.getsize(file) <= _MAX_FILE_BYTES:
                    with tokenize.open(file) as source:
                        content = source.read()
                        self._modified[file] = os.fstat(source.fileno()).st_mtime
                    self._files[file] = content if self._is_unchanged(file, content) else None

    def add_files(self, contents: Mapping[str, str]) -> None:
        """For source that is in no file."""
        self._files.update(contents)

    def edited(self, files: Iterable[str]) -> dict[str, bool]:
        """Those that have changed since the job started, each with whether we have what it was before."""
        files = list(files)
        for file in (file for file in files if file in self._modified and not self._foreign):
            with contextlib.suppress(OSError):
                was_read_in_time = self._modified[file] <= self._started
                if not was_read_in_time or os.path.getmtime(file) != self._modified[file]:
                    self._edited[file] = was_read_in_time
        return {file: self._edited[file] for file in files if file in self._edited}

    def blocks(self, frame: Frame) -> tuple[Block, ...]:
        place = (frame.file, frame.line)
        if place not in self._blocks and (source := self._files.get(frame.file)) is not None:
            part = _definition_around(source, frame.line) if frame.library else source
            self._blocks[place] = blocks_around(part, frame.line)
        return self._blocks.get(place, ())

    def controls(self, frame: Frame) -> tuple[Control, ...]:
        place = (frame.file, frame.line)
        if place not in self._controls and (source := self._files.get(frame.file)):
            self._controls[place] = controls_of(source, frame.line)
        return self._controls.get(place, ())

    def function(self, frame: Frame) -> Function:
        place = (frame.file, frame.line)
        if place not in self._functions and (source := self._files.get(frame.file)):
            self._functions[place] = function_at(source, frame.line)
        return self._functions.get(place, Function())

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
                self.text(frame.file, self.function(frame).decorator)
                for control in self.controls(frame)[-_KEPT_CONTROLS:]:
                    self.text(frame.file, control.header)
                if operands:
                    self.operand(frame)

    def as_json(self) -> list[dict[str, Any]]:
        blocks = {place: [(*b[:4], None, *b[4:]) for b in found] for place, found in self._blocks.items()}
        kinds: dict[str, Mapping[tuple[str, int], object]] = {
            "text": self._text,
            "blocks": blocks,
            "operand": self._operands,
            "controls": self._controls,
            "function": self._functions,
            "edited": {(file, 0): was_read for file, was_read in self._edited.items()},
        }
        return [
            {"file": file, "line": line, kind: value}
            for kind, values in kinds.items()
            for (file, line), value in values.items()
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


def _definition_around(source: str, line: int) -> str:
    """Only the top-level function or class that has this line, at its own lines. torch's files are slow to parse."""
    lines = source.split("\n")
    above, below = reversed(range(min(line, len(lines)))), range(line, len(lines))
    first = next((index for index in above if lines[index].startswith(("def ", "class "))), 0)
    end = next((index for index in below if lines[index].startswith(("def ", "class ", "@"))), len(lines))
    part = "\n" * first + "\n".join(lines[first:end])
    # The cut may have gone through a string, or the line may be at the top level, which earlier lines decide.
    return part if first and spans(parse(part).body[:1], line) else source


def _block(kind: Any, header: Any, first: Any, last: Any, *flags: Any) -> Block:
    """Format 1 has a flag in front that is no longer used."""
    return Block(kind, int(header), int(first), int(last), *flags[1:])


def _typed(example: Facts, stored: list[Any]) -> Facts:
    """The stored fields, each of the type that the example has there."""
    kinds: list[Any] = [type(field) for field in example]
    return type(example)(*(kind(value) for kind, value in zip(kinds, stored, strict=False)))
