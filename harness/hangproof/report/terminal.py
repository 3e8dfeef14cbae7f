"""Fit a report to the terminal that shows it. A pipe gets the plain text."""

from __future__ import annotations

import itertools
import os
import re
import textwrap
from collections.abc import Iterator
from typing import TextIO

from hangproof.report.text import printable

_NARROWEST = 24
_HEADLINE = re.compile(r"[A-Z]{4,}( \([a-z ]+\))?:")
_TABLE_HEADER = re.compile(r"  (collective|group) {3,}ranks? \d")
_SOURCE = re.compile(r"  [> ] +\d+ \| ")
_FULL_REPORT = "  Full report: "
_MARK = "<- first difference"
_BOLD, _RED, _GREEN, _YELLOW = "1", "1;31", "1;32", "1;33"
_TONES = {"PASS": _GREEN, "INCONCLUSIVE": _YELLOW, "INTERRUPTED": _YELLOW}


def show(report: str, stream: TextIO | None) -> None:
    if stream is None:  # it was closed before Python started
        return
    encoding = stream.encoding or "utf-8"
    text = printable(report).encode(encoding, "backslashreplace").decode(encoding)
    if stream.isatty():
        text = printable(fit(text, _width(stream)))  # again, as other words now start the lines
    print(paint(text) if _wants_colour(stream) else text, file=stream, flush=True)


def fit(report: str, width: int) -> str:
    """What follows the report proper is there to be pasted, so its indented lines stay whole."""
    width, lines = max(width, _NARROWEST), []
    body, seam, rest = report.partition(f"\n{_FULL_REPORT}")
    for section in body.split("\n\n"):
        rows = section.split("\n")
        if _TABLE_HEADER.match(section) and max(map(len, rows)) > width:
            rows = list(_stacked(rows))
        lines += [*(part for row in rows for part in _wrapped(row, width)), ""]
    after = (seam + rest).split("\n")[1:]
    return "\n".join(
        lines[:-1] + [part for row in after for part in ([row] if row[:1] == " " else _wrapped(row, width))]
    )


def paint(report: str) -> str:
    """Colour only adds emphasis: each of these is marked in the text too."""

    def painted(text: str, code: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m"

    report = re.sub(r"^  > .*|^  Fix:", lambda match: painted(match[0], _BOLD), report, flags=re.MULTILINE)
    report = re.sub(f"{_MARK}$", painted(_MARK, _YELLOW), report, flags=re.MULTILINE)
    if headline := _HEADLINE.search(report):
        return report.replace(headline[0], painted(headline[0], _TONES.get(headline[0][:-1], _RED)), 1)
    return report


def _stacked(rows: list[str]) -> Iterator[str]:
    """The table with its columns below each other."""
    starts = [match.start() for match in re.finditer(r"(?<=  )\S", rows[0])]

    def cells(row: str) -> list[str]:
        return [row[start:end].strip() for start, end in itertools.pairwise([*starts, None])]

    noun, *ranks = cells(rows[0])
    for row in rows[1:]:
        number, *calls = cells(row.removesuffix(_MARK))
        if set(calls) <= {"matched", ""}:
            yield f"  {noun} {number}: matched" if any(calls) else f"  {number}"
            continue
        yield f"  {noun} {number} {_MARK if row.endswith(_MARK) else ''}".rstrip()
        yield from (f"    {who}: {call}" for who, call in zip(ranks, calls, strict=True) if call)


def _wrapped(line: str, width: int) -> list[str]:
    """Paths and commands stay whole, so that they can be clicked or pasted."""
    if len(line) <= width or line.startswith("  hangproof "):
        return [line]
    gutter = _SOURCE.match(line)
    indent = " " * (gutter.end() - 2) + "| " if gutter else " " * (len(line) - len(line.lstrip()) + 2)
    return textwrap.wrap(
        line, width, subsequent_indent=indent[: width // 2], break_long_words=False, break_on_hyphens=False
    )


def _width(stream: TextIO) -> int:
    if (columns := os.environ.get("COLUMNS", "")).isdecimal() and int(columns):
        return int(columns)
    try:
        return os.get_terminal_size(stream.fileno()).columns or 1 << 16
    except (OSError, ValueError):
        return 1 << 16


def _wants_colour(stream: TextIO) -> bool:
    if os.environ.get("NO_COLOR"):
        return False
    forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
    return forced or (stream.isatty() and os.environ.get("TERM") != "dumb")
