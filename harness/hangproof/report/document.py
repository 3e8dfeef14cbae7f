"""A report before it is laid out: lines and tables that know what they are, so that a terminal can fit them."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable
from typing import NamedTuple

from hangproof.model.verdict import Outcome
from hangproof.report.escaping import printable

FIRST_DIFFERENCE = "<- first difference"


class Line(NamedTuple):
    text: str
    emphasis: int = 0  # how many of its first characters stand out
    outcome: Outcome | None = None  # which gives those their colour
    gutter: int = 0  # of a line of source: the width of its number and the bar
    wraps: bool = True  # paths and commands stay whole, so that they can be clicked or pasted


class Row(NamedTuple):
    number: str
    cells: tuple[str, ...] = ()
    is_first_difference: bool = False
    is_matched: bool = False  # it stands for the calls before the first difference


class Table(NamedTuple):
    """Calls side by side, with a column for each set of ranks."""

    noun: str  # what the rows are
    columns: tuple[str, ...]
    rows: tuple[Row, ...]

    def lines(self) -> list[Line]:
        rows = [[self.noun, *self.columns]]
        for row in self.rows:
            rows.append([row.number, *row.cells, *([FIRST_DIFFERENCE] if row.is_first_difference else [])])
        return list(map(indented, align(rows)))


Document = list[Line | Table]


def align(rows: list[list[str]]) -> list[str]:
    """Pad the cells into columns."""
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(max(map(len, rows)))]
    padded = ([cell.ljust(width) for cell, width in zip(row, widths, strict=False)] for row in rows)
    return ["   ".join(cells).rstrip() for cells in padded]


def headline(outcome: Outcome, label: str, summary: str) -> Line:
    return Line(f"{label}: {summary}", len(label) + 1, outcome)


def indented(text: str) -> Line:
    return Line(textwrap.indent(text, "  "))


def joined(sections: Iterable[Iterable[Line | Table]]) -> Document:
    """The sections that are not empty, with a blank line between them."""
    document: Document = []
    for section in filter(None, map(list, sections)):
        document += [Line(""), *section] if document else section
    return document


def as_text(document: Document) -> str:
    lines = (line for part in document for line in (part.lines() if isinstance(part, Table) else [part]))
    return printable("\n".join(line.text for line in lines))
