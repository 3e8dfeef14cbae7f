"""A matrix as text, Markdown and JSON."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from hangproof.model.upgrades import SKIPPED, UNAVAILABLE, Cell, Change, Matrix, Result
from hangproof.model.wording import count_of
from hangproof.report import collective_changes
from hangproof.report.document import align
from hangproof.report.escaping import printable

FORMAT = 1
TITLE = "# hangproof matrix"
_MAX_REPORTS = 3


class _Item(NamedTuple):
    text: str
    detail: str = ""  # shown as it is


def as_text(matrix: Matrix) -> str:
    parts = ["\n".join(align(_grid(matrix, str))), _legend(matrix)]
    for heading, items in _sections(matrix):
        lines = [heading]
        for item in items:
            lines.append(f"  {item.text}")
            if item.detail:
                lines.append(textwrap.indent(item.detail, "      "))
        parts.append("\n".join(lines))
    text = "\n\n".join(filter(None, [*parts, _conclusion(matrix)]))
    return printable(text).replace(f"{os.getcwd()}/", "")


def as_markdown(matrix: Matrix) -> str:
    header, *rows = _grid(matrix, _escaped)
    table = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    parts = [TITLE, _escaped(_conclusion(matrix)), "\n".join(table), _escaped(_legend(matrix))]
    for heading, items in _sections(matrix):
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


def cell_text(result: Result) -> str:
    return str(result.cause).replace("-", " ") if result.outcome == UNAVAILABLE else str(result)


def _cell_json(cell: Cell) -> dict[str, Any]:
    result = cell.result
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
        "news": cell.improvement,
        "compared_with": cell.compared_with and cell.compared_with.name,
        "collective_changes": [_change_json(change) for change in cell.changes],
    }


def _change_json(change: Change) -> dict[str, Any]:
    source = change.source
    return {
        "kind": change.kind,
        "summary": collective_changes.describe(change),
        "op": source.op,
        "calls": source.calls,
        "often": collective_changes.how_often(source),
        **{key: getattr(source, key) for key in ("library", "file", "line", "function", "text")},
    }


def _grid(matrix: Matrix, escaped: Callable[[str], str]) -> list[list[str]]:
    texts = {}
    for cell in matrix.cells:
        mark = " *" if cell.changed else ""
        texts[cell.row, id(cell.column)] = escaped(cell_text(cell.result) + mark)
    return [
        ["scenario", *(escaped(column.heading) for column in matrix.columns)],
        *([escaped(row), *(texts.get((row, id(c)), "-") for c in matrix.columns)] for row in matrix.rows),
    ]


def _legend(matrix: Matrix) -> str:
    return "* differs from the column before it" if any(cell.changed for cell in matrix.cells) else ""


def _sections(matrix: Matrix) -> list[tuple[str, list[_Item]]]:
    environments = [
        _Item(f"{column.heading}: {', '.join(' '.join(pair) for pair in column.versions.items())}")
        for column in matrix.columns
        if column.versions
    ]
    improvements = [
        _Item(
            f"{cell.row} on {cell.column.name}: {cell.result}, where the {matrix.reference} has {cell.known}"
        )
        for cell in matrix.cells
        if cell.improvement
    ]
    sections = [
        ("Environments", environments),
        ("No answer", _unanswered(matrix)),
        ("Collectives that changed, in jobs that pass", _changes(matrix)),
        ("News", improvements),
        ("Regressions" if matrix.reference else "Failures", _failures(matrix)),
    ]
    return [(heading, items) for heading, items in sections if items]


def _unanswered(matrix: Matrix) -> list[_Item]:
    alike: dict[str, list[Cell]] = {}
    for cell in matrix.cells:
        if not cell.result.conclusive:
            where = "" if cell.result.outcome == SKIPPED else f"{cell.column.name}: "
            alike.setdefault(f"{where}{cell_text(cell.result)}: {cell.result.summary}", []).append(cell)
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
            for change in cell.changes:
                source, sentence = change.source, collective_changes.describe(change)
                item = _Item(f"Since {since}, {column.name} {sentence}", source.text)
                key = (since, column.name, change.kind, source.op, source.file, source.line)
                alike.setdefault(key, (item, []))[1].append(cell.row)
    return [item._replace(text=item.text + _rows(matrix, rows)) for item, rows in alike.values()]


def _failures(matrix: Matrix) -> list[_Item]:
    items, reported = [], set[str]()
    for cell in (cell for cell in matrix.cells if cell.regression):
        known = f", where the {matrix.reference} has {cell.known or 'nothing'}" if matrix.reference else ""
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


def _conclusion(matrix: Matrix) -> str:
    failures = sum(cell.regression for cell in matrix.cells)
    if matrix.reference:
        text = f"{count_of(failures, 'regression')} against the {matrix.reference}"
    else:
        text = count_of(failures, "failure")
    text += f", in {count_of(len(matrix.cells), 'cell')}"
    if unanswered := sum(not cell.result.conclusive for cell in matrix.cells):
        text += f"; {unanswered} gave no answer"
    return f"{text}."


def _escaped(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~#$!]", r"\\\g<0>", printable(text).replace("\n", " "))
