"""Put the ranks in rows, and the calls that were paired in one column."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from hangproof.model.history import Call, Firing, RankLog
from hangproof.model.operations import Group
from hangproof.report.page.phrases import state_of
from hangproof.report.page_model import PageModel

MOST_ROWS = 12


class Event(NamedTuple):
    what: Call | Firing
    diverges: bool = False
    waits: bool = False

    @property
    def is_marked(self) -> bool:
        return self.diverges or self.waits or isinstance(self.what, Firing)

    @property
    def kind(self) -> Hashable:
        """Sizes, peers and groups differ between ranks that do the same thing, and count only where it broke."""
        what = self.what
        if isinstance(what, Firing):
            return what.number
        operation = what.operation
        kind = (operation.op, what.site.identity, len(operation.group.members))
        if not self.diverges:
            return (*kind, self.waits)
        return (*kind, self.waits, what.count, operation.dtype, operation.reduce_op, operation.peer)


@dataclass
class Row:
    ranks: list[int]  # the events are those of the first
    events: list[Event]
    state: tuple[str, str]
    is_culprit: bool


Column = tuple[Event | None, ...]  # one for each row


def rows_of(model: PageModel) -> tuple[list[Row], list[Row]]:
    """Those to show, and the rest."""
    oldest, culprits = _oldest_shown(model), set(model.finding.culprits)
    alike: dict[Hashable, Row] = {}
    for rank, log in model.ranks.items():
        row = Row([], _events(model, log, oldest), state_of(model, log), rank in culprits)
        key = (hash(tuple(event.kind for event in row.events)), row.state, row.is_culprit)
        alike.setdefault(key, row).ranks.append(rank)

    def weight(row: Row) -> tuple[bool, bool, bool, int]:
        faulted = any(isinstance(event.what, Firing) for event in row.events)
        return row is not largest, not row.is_culprit, not faulted, -len(row.ranks)

    largest = max(alike.values(), key=lambda row: len(row.ranks), default=None)
    ordered = sorted(alike.values(), key=weight)
    return sorted(ordered[:MOST_ROWS], key=lambda row: row.ranks[0]), ordered[MOST_ROWS:]


def columns_of(rows: list[Row]) -> list[Column]:
    """A column is placed once every row that has a part in it has got there. In a deadlock none may have."""
    keys = _pairings(rows)
    to_come = Counter(key for own in keys for key in own)
    positions = [0] * len(rows)
    columns: list[Column] = []
    while heads := {i: own[positions[i]] for i, own in enumerate(keys) if positions[i] < len(own)}:
        ready = (key for key, count in Counter(heads.values()).items() if count == to_come[key])
        chosen = next(ready, next(iter(heads.values())))
        taking = [i for i, key in heads.items() if key == chosen]
        columns.append(tuple(row.events[positions[i]] if i in taking else None for i, row in enumerate(rows)))
        to_come[chosen] -= len(taking)
        for i in taking:
            positions[i] += 1
    return columns


def _oldest_shown(model: PageModel) -> dict[str, int]:
    """For each group, the oldest call that is known for every rank whose record has lost its start."""
    oldest: dict[str, int] = {}
    for log in model.ranks.values():
        first: dict[str, int] = {}
        for call in log.calls:
            if call.is_collective:
                first.setdefault(_name(call.group), call.seq)
        for name, seq in first.items():
            oldest[name] = max(oldest.get(name, 0), seq)
    for call in (*model.diverged.values(), *(pending.call for pending in model.pending.values())):
        if call.is_collective:
            oldest[_name(call.group)] = min(oldest.get(_name(call.group), 0), call.seq)
    return oldest


def _name(group: Group) -> str:
    return f"{group.name}/{group.incarnation}/{group.backend}"


def _events(model: PageModel, log: RankLog, oldest: dict[str, int]) -> list[Event]:
    calls = list(log.calls)
    if any(oldest.values()):
        early = (
            i for i, call in enumerate(calls) if call.is_collective and call.seq < oldest[_name(call.group)]
        )
        calls = calls[max(early, default=-1) + 1 :]
    diverged, pending = model.diverged.get(log.rank), model.pending.get(log.rank)
    waited = [pending.call] if pending else []
    waited += [] if log.gone else [wait.call for wait in log.waits.values()]
    events = [Event(call, call is diverged, call in waited) for call in calls]
    latest: dict[int, tuple[int, Firing]] = {}  # a fault that goes on firing is marked where it began
    for firing in reversed(log.firings):
        latest[firing.number] = (sum(call.time <= firing.time for call in calls), firing)
    for position, firing in sorted(latest.values(), key=lambda placed: placed[0], reverse=True):
        events.insert(position, Event(firing))
    return events


def _pairings(rows: list[Row]) -> list[list[Hashable]]:
    """A key for each event. Groups that do the same job side by side, as the rows of a mesh do, share keys."""
    roles: dict[Group, int] = {}
    known: list[tuple[int, set[int]]] = []  # each role's first site, and the members of its groups

    def key(event: Event) -> Hashable:
        call = event.what
        if isinstance(call, Firing):
            return ("fault", call.number)
        if not call.is_collective:
            return min(id(call), id(call.partner or call))
        if call.group not in roles:
            site, members = call.site.identity, call.group.members
            fits = (
                i for i, (first, ranks) in enumerate(known) if first == site and ranks.isdisjoint(members)
            )
            role = roles[call.group] = next(fits, len(known))
            known.extend([(site, set())] if role == len(known) else [])
            known[role][1].update(members)
        return (roles[call.group], call.seq)

    return [[key(event) for event in row.events] for row in rows]
