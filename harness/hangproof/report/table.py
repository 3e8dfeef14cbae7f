"""The collectives around the first divergence, side by side. Ranks that agree share a column."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from hangproof.model.diagnosis import Slot
from hangproof.model.history import Call, History
from hangproof.model.operations import FORMING_OPS, UNKNOWN
from hangproof.model.wording import name_ranks

_ROWS_AFTER = 3
_MAX_COLUMNS = 4


def divergence_table(history: History, slot: Slot, locate: Callable[[Call], str]) -> list[str]:
    group, first = slot
    last = max(history.made.get(group, {}).values(), default=0) - 1
    indexes = list(range(first, min(last, first + _ROWS_AFTER) + 1))
    stuck = sorted(wait.call.index for wait in history.open_waits() if wait.call.group == group)
    indexes += [index for index in stuck[:1] if index > first + _ROWS_AFTER]
    variants = {
        i: list({(c.operation, c.count): c for c in history.slot(group, i).values()}.values())
        for i in indexes
    }
    columns: dict[tuple[str, ...], list[int]] = {}
    for rank in (rank for rank in group.members if rank in history.ranks):
        cells = tuple(_cell(history, rank, Slot(group, index), locate, variants) for index in indexes)
        columns.setdefault(cells, []).append(rank)
    shown = list(columns.items())[:_MAX_COLUMNS]
    rows = [["collective" if group.backend else "group", *(name_ranks(ranks, most=6) for _, ranks in shown)]]
    if first and group.backend:
        earlier = ("" if history.ranks[ranks[0]].absent else "matched" for _, ranks in shown)
        rows.append([f"1-{first}" if first > 1 else "1", *earlier])
    for row, index in enumerate(indexes):
        if row and index > indexes[row - 1] + 1:
            rows.append(["..."])
        mark = ["<- first difference"] if index == first else []
        rows.append(
            [str(index + 1) if group.backend else group.name, *(cells[row] for cells, _ in shown), *mark]
        )
    return align(rows)


def divergence_json(history: History, slot: Slot) -> dict[str, Any]:
    calls = history.slot(*slot)
    return {
        "collective": slot.position + 1,
        "group": {"name": slot.group.name, "ranks": list(slot.group.members)},
        "calls": [_call_json(call) for _, call in sorted(calls.items())],
    }


def align(rows: list[list[str]]) -> list[str]:
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(max(map(len, rows)))]
    return [
        "   ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)).rstrip()
        for row in rows
    ]


def _cell(
    history: History, rank: int, slot: Slot, locate: Callable[[Call], str], variants: dict[int, list[Call]]
) -> str:
    log, call = history.ranks[rank], history.slot(*slot).get(rank)
    waited = [] if log.gone else [wait.call for wait in log.waits.values()]
    if log.absent:
        return "(no record)"
    if call is None:
        if history.made.get(slot.group, {}).get(rank, 0) != slot.position:
            return ""
        if log.gone or log.exiting:
            return "(exited)"
        elsewhere = next(
            (other for other in waited if other.group != slot.group or not other.takes_slot), None
        )
        return f"({elsewhere.op} {locate(elsewhere)}, not in this group)" if elsewhere else ""
    rivals = [other for other in variants[slot.position] if other.op == call.op]
    return " ".join(
        filter(None, [call.op + _arguments(call, rivals), locate(call), "(waiting)" * (call in waited)])
    )


def _arguments(call: Call, rivals: list[Call]) -> str:
    """Only those on which the ranks disagree."""
    shown: list[Callable[[Call], object]] = [
        lambda c: "" if c.count == UNKNOWN or c.op in FORMING_OPS else c.own_count,
        lambda c: c.operation.dtype,
        lambda c: c.operation.reduce_op,
        lambda c: f"root {c.operation.peer}",
    ]
    differing = [str(show(call)) for show in shown if len({show(rival) for rival in rivals}) > 1]
    return f"[{' '.join(differing)}]" if any(differing) else ""


def _call_json(call: Call) -> dict[str, Any]:
    frame, operation = call.site.user_frame, call.operation
    return {
        "rank": call.rank,
        "op": call.op,
        "elements": None if call.count == UNKNOWN else call.own_count,
        "dtype": operation.dtype or None,
        "reduce_op": operation.reduce_op or None,
        "root": None if operation.peer == UNKNOWN else operation.peer,
        "label": call.site.label or None,
        "step": call.step,
        "epoch": None if call.epoch == UNKNOWN else call.epoch,
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
    }
