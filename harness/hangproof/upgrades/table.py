"""A matrix as text, Markdown and JSON."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from hangproof.model.wording import count_of
from hangproof.report.table import align
from hangproof.report.text import printable
from hangproof.upgrades.matrix import Cell, Matrix
from hangproof.upgrades.results import SKIPPED, UNAVAILABLE, Result

FORMAT = 1
TITLE = "# hangproof matrix"
_MAX_REPORTS = 3


class _Item(NamedTuple):
    text: str
    detail: str = ""  # shown as it is


def as_text(matrix: Matrix, known_as: str) -> str:
    """`known_as` names the reference, as in "the baseline"."""
    parts = ["\n".join(align(_grid(matrix, str))), _legend(matrix)]
    for heading, items in _sections(matrix, known_as):
        lines = [heading]
        for item in items:
            lines += [f"  {item.text}", *([textwrap.indent(item.detail, "      ")] if item.detail else [])]
        parts.append("\n".join(lines))
    return printable("\n\n".join(filter(None, [*parts, _conclusion(matrix, known_as)]))).replace(
        f"{os.getcwd()}/", ""
    )


def as_markdown(matrix: Matrix, known_as: str) -> str:
    header, *rows = _grid(matrix, _escaped)
    table = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    parts = [TITLE, _escaped(_conclusion(matrix, known_as)), "\n".join(table), _escaped(_legend(matrix))]
    for heading, items in _sections(matrix, known_as):
        parts.append(f"## {_escaped(heading)}")
        for item in items:
            parts += [
                f"- {_escaped(item.text)}",
                textwrap.indent(printable(item.detail), "      ", lambda _: True),
            ]
    return "\n\n".join(filter(None, parts)) + "\n"


def as_json(matrix: Matrix) -> dict[str, Any]:
    return {
        "format": FORMAT,
        "exit_status": matrix.exit_status,
        "environments": [
            {
                "name": c.name,
                "python": c.python or None,
                "versions": c.versions,
                "problem": c.problem and c.problem.summary,
            }
            for c in matrix.columns
        ],
        "scenarios": matrix.rows,
        "cells": [_cell_json(cell) for cell in matrix.cells],
    }


def shown(result: Result) -> str:
    return str(result.cause).replace("-", " ") if result.outcome == UNAVAILABLE else str(result)


def _cell_json(cell: Cell) -> dict[str, Any]:
    result, fields = cell.result, ("op", "calls", "often", "library", "file", "line", "function", "text")
    return {
        "scenario": cell.row,
        "environment": cell.column.name,
        "outcome": result.outcome,
        "cause": result.cause,
        "summary": result.summary,
        **{key: result.verdict.get(key) for key in ("culprit_ranks", "sites", "run_dir")},
        "changed": cell.changed,
        "known": cell.known and str(cell.known),
        "regression": cell.regression,
        "news": cell.news,
        "compared_with": cell.compared_with and cell.compared_with.name,
        "collective_changes": [
            {"kind": c.kind, "summary": c.sentence, **{key: getattr(c.source, key) for key in fields}}
            for c in cell.changes
        ],
    }


def _grid(matrix: Matrix, escaped: Callable[[str], str]) -> list[list[str]]:
    texts = {(c.row, id(c.column)): escaped(shown(c.result) + " *" * c.changed) for c in matrix.cells}
    return [
        ["scenario", *(escaped(column.heading) for column in matrix.columns)],
        *([escaped(row), *(texts.get((row, id(c)), "-") for c in matrix.columns)] for row in matrix.rows),
    ]


def _legend(matrix: Matrix) -> str:
    return "* differs from the column before it" if any(cell.changed for cell in matrix.cells) else ""


def _sections(matrix: Matrix, known_as: str) -> list[tuple[str, list[_Item]]]:
    environments = [
        _Item(f"{column.heading}: {', '.join(' '.join(pair) for pair in column.versions.items())}")
        for column in matrix.columns
        if column.versions
    ]
    news = [
        _Item(f"{cell.row} on {cell.column.name}: {cell.result}, where {known_as} has {cell.known}")
        for cell in matrix.cells
        if cell.news
    ]
    sections = [
        ("Environments", environments),
        ("No answer", _unanswered(matrix)),
        ("Collectives that changed, in jobs that pass", _changes(matrix)),
        ("News", news),
        ("Regressions" if matrix.has_reference else "Failures", _failures(matrix, known_as)),
    ]
    return [(heading, items) for heading, items in sections if items]


def _unanswered(matrix: Matrix) -> list[_Item]:
    alike: dict[str, list[Cell]] = {}
    for cell in matrix.cells:
        if not cell.result.conclusive:
            where = "" if cell.result.outcome == SKIPPED else f"{cell.column.name}: "
            alike.setdefault(f"{where}{shown(cell.result)}: {cell.result.summary}", []).append(cell)
    return [
        _Item(text + ("" if cells[0].column.problem else _rows(matrix, [cell.row for cell in cells])))
        for text, cells in alike.items()
    ]


def _changes(matrix: Matrix) -> list[_Item]:
    """A line of a framework is shown once, with the figures of the first row that reaches it."""
    alike: dict[Hashable, tuple[_Item, list[str]]] = {}
    for column in matrix.columns:
        for cell in (cell for cell in matrix.cells if cell.column is column):
            since = cell.compared_with.heading if cell.compared_with else ""
            for kind, source, sentence in cell.changes:
                item = _Item(f"Since {since}, {column.name} {sentence}", source.text)
                key = (since, column.name, kind, source.op, source.file, source.line)
                alike.setdefault(key, (item, []))[1].append(cell.row)
    return [item._replace(text=item.text + _rows(matrix, rows)) for item, rows in alike.values()]


def _failures(matrix: Matrix, known_as: str) -> list[_Item]:
    items, reported = [], set[str]()
    for cell in (cell for cell in matrix.cells if cell.regression):
        known = f", where {known_as} has {cell.known or 'nothing'}" if matrix.has_reference else ""
        in_full = cell.row not in reported and len(reported) < _MAX_REPORTS
        detail = cell.result.verdict.get("report") if in_full else None
        items.append(
            _Item(f"{cell.row} on {cell.column.name}: {cell.result}{known}", detail or cell.result.summary)
        )
        reported.add(cell.row)
    return items


def _rows(matrix: Matrix, rows: list[str]) -> str:
    first, *others = dict.fromkeys(rows)
    return f" [{first}{f'; also {len(others)} more' if others else ''}]" if len(matrix.rows) > 1 else ""


def _conclusion(matrix: Matrix, known_as: str) -> str:
    count = sum(cell.regression for cell in matrix.cells)
    found = (
        f"{count_of(count, 'regression')} against {known_as}"
        if matrix.has_reference
        else count_of(count, "failure")
    )
    open_cells = sum(not cell.result.conclusive for cell in matrix.cells)
    return f"{found}, in {count_of(len(matrix.cells), 'cell')}" + (
        f"; {open_cells} gave no answer." if open_cells else "."
    )


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$!]", r"\\\g<0>", printable(text).replace("\n", " "))
