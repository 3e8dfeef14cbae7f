"""The collectives around the first divergence, side by side. Ranks that agree share a column."""

from __future__ import annotations

from hangproof.model.history import Call, History, Position
from hangproof.model.wording import name_ranks
from hangproof.report.document import Row, Table
from hangproof.report.phrases import differing_arguments, place_of

_ROWS_AFTER = 3
_MAX_COLUMNS = 4


def divergence_table(history: History, position: Position) -> Table:
    group, first = position
    last = max(history.next_seq.get(group, {}).values(), default=0) - 1
    numbers = list(range(first, min(last, first + _ROWS_AFTER) + 1))
    stuck_at = min((wait.call.seq for wait in history.open_waits() if wait.call.group == group), default=0)
    if stuck_at > first + _ROWS_AFTER:
        numbers.append(stuck_at)
    variants = {
        seq: list(
            {(call.operation, call.count): call for call in history.calls_at(group, seq).values()}.values()
        )
        for seq in numbers
    }
    columns: dict[tuple[str, ...], list[int]] = {}
    for rank in (rank for rank in group.members if rank in history.ranks):
        cells = tuple(_cell(history, rank, Position(group, seq), variants[seq]) for seq in numbers)
        columns.setdefault(cells, []).append(rank)
    shown = list(columns.items())[:_MAX_COLUMNS]

    rows = []
    if first and group.backend:
        earlier = tuple("" if history.ranks[ranks[0]].absent else "matched" for _, ranks in shown)
        rows.append(Row(f"1-{first}" if first > 1 else "1", earlier, is_matched=True))
    for i, seq in enumerate(numbers):
        if i and seq > numbers[i - 1] + 1:
            rows.append(Row("..."))
        number = str(seq + 1) if group.backend else group.name
        rows.append(Row(number, tuple(cells[i] for cells, _ in shown), is_first_difference=seq == first))
    headings = tuple(name_ranks(ranks, most=6) for _, ranks in shown)
    return Table("collective" if group.backend else "group", headings, tuple(rows))


def _cell(history: History, rank: int, position: Position, variants: list[Call]) -> str:
    """What one rank did at a position. `variants` has one call there for each set of arguments."""
    log, call = history.ranks[rank], history.calls_at(*position).get(rank)
    waited = [] if log.gone else [wait.call for wait in log.waits.values()]
    if log.absent:
        return "(no record)"
    if call is not None:
        op = call.op + differing_arguments(call, variants)
        return " ".join(filter(None, [op, _locate(call), "(waiting)" if call in waited else ""]))
    if history.next_seq.get(position.group, {}).get(rank, 0) != position.seq:
        return ""
    if log.gone or log.exiting:
        return "(exited)"
    elsewhere = next((c for c in waited if c.group != position.group or not c.is_collective), None)
    return f"({elsewhere.op} {_locate(elsewhere)}, not in this group)" if elsewhere else ""


def _locate(call: Call) -> str:
    place = place_of(call.site.stack)
    return f"{place} {call.site.label!r}" if call.site.label else place
