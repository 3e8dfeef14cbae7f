"""Fit a report to the terminal that shows it. A pipe gets the plain text."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Iterator
from typing import TextIO

from hangproof.model.verdict import Outcome
from hangproof.report.document import FIRST_DIFFERENCE, Document, Line, Table
from hangproof.report.escaping import encodable, printable

_NARROWEST, _UNLIMITED = 24, 1 << 30
_BOLD, _RED, _GREEN, _YELLOW = "1", "1;31", "1;32", "1;33"
_COLOURS = {None: _BOLD, Outcome.PASS: _GREEN, Outcome.INCONCLUSIVE: _YELLOW, Outcome.INTERRUPTED: _YELLOW}


def show(document: Document, stream: TextIO | None) -> None:
    if stream is not None:  # it may have been closed before Python started
        print(
            render(document, _width(stream), _wants_colour(stream), stream.encoding), file=stream, flush=True
        )


def render(document: Document, width: int, colour: bool, encoding: str | None = None) -> str:
    """Colour only adds emphasis: all that it marks is marked in the text too."""
    width, shown = max(width, _NARROWEST), []
    for part in document:
        for line in _fitted(part, width) if isinstance(part, Table) else [part]:
            text = encodable(printable(line.text), encoding)
            # Escaped again, as other words now start the lines.
            pieces = [printable(piece) for row in text.split("\n") for piece in _wrapped(row, line, width)]
            if colour and line.emphasis:
                start, rest = pieces[0][: line.emphasis], pieces[0][line.emphasis :]
                pieces[0] = _painted(start, _COLOURS.get(line.outcome, _RED)) + rest
            if colour and isinstance(part, Table):
                pieces[-1] = pieces[-1].replace(FIRST_DIFFERENCE, _painted(FIRST_DIFFERENCE, _YELLOW))
            shown += pieces
    return "\n".join(shown)


def _fitted(table: Table, width: int) -> list[Line]:
    lines = table.lines()
    return lines if max(len(line.text) for line in lines) <= width else list(map(Line, _stacked(table)))


def _stacked(table: Table) -> Iterator[str]:
    """The table with its columns below each other."""
    for row in table.rows:
        if not any(row.cells):
            yield f"  {row.number}"
        elif row.is_matched:
            yield f"  {table.noun} {row.number}: matched"
        else:
            yield f"  {table.noun} {row.number} {FIRST_DIFFERENCE if row.is_first_difference else ''}".rstrip()
            yield from (
                f"    {who}: {call}" for who, call in zip(table.columns, row.cells, strict=True) if call
            )


def _wrapped(text: str, line: Line, width: int) -> list[str]:
    if len(text) <= width or not line.wraps:
        return [text]
    indent = "| ".rjust(line.gutter) if line.gutter else " " * (len(text) - len(text.lstrip()) + 2)
    indent = indent[: width // 2]
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    ) or [""]


def _painted(text: str, code: str) -> str:
    return f"\x1b[{code}m{text}\x1b[0m"


def _width(stream: TextIO) -> int:
    if not stream.isatty():
        return _UNLIMITED
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    try:
        return os.get_terminal_size(stream.fileno()).columns or _UNLIMITED
    except (OSError, ValueError):
        return _UNLIMITED


def _wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
    return forced or (stream.isatty() and os.environ.get("TERM") != "dumb")
