"""Put the ranks in lanes, and the calls that were paired in one column."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from hangproof.model.history import Call, Firing, RankLog
from hangproof.model.operations import Group
from hangproof.report.page.phrases import state_of
from hangproof.report.scene import Scene

MOST_LANES = 12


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
class Lane:
    ranks: list[int]  # the events are those of the first
    events: list[Event]
    state: tuple[str, str]
    is_culprit: bool


Column = tuple[Event | None, ...]  # one for each lane


def lanes_of(scene: Scene) -> tuple[list[Lane], list[Lane]]:
    """Those to show, and the rest."""
    floors, culprits = _floors(scene), set(scene.diagnosis.culprits)
    alike: dict[Hashable, Lane] = {}
    for rank, log in scene.ranks.items():
        lane = Lane([], _events(scene, log, floors), state_of(scene, log), rank in culprits)
        key = (hash(tuple(event.kind for event in lane.events)), lane.state, lane.is_culprit)
        alike.setdefault(key, lane).ranks.append(rank)

    def weight(lane: Lane) -> tuple[bool, bool, bool, int]:
        faulted = any(isinstance(event.what, Firing) for event in lane.events)
        return lane is not largest, not lane.is_culprit, not faulted, -len(lane.ranks)

    largest = max(alike.values(), key=lambda lane: len(lane.ranks), default=None)
    ordered = sorted(alike.values(), key=weight)
    return sorted(ordered[:MOST_LANES], key=lambda lane: lane.ranks[0]), ordered[MOST_LANES:]


def columns_of(lanes: list[Lane]) -> list[Column]:
    """A column is placed once every lane that has a part in it has got there. In a deadlock none may have."""
    keys = _pairings(lanes)
    to_come = Counter(key for own in keys for key in own)
    positions = [0] * len(lanes)
    columns: list[Column] = []
    while heads := {i: own[positions[i]] for i, own in enumerate(keys) if positions[i] < len(own)}:
        ready = (key for key, count in Counter(heads.values()).items() if count == to_come[key])
        chosen = next(ready, next(iter(heads.values())))
        taking = [i for i, key in heads.items() if key == chosen]
        columns.append(
            tuple(lane.events[positions[i]] if i in taking else None for i, lane in enumerate(lanes))
        )
        to_come[chosen] -= len(taking)
        for i in taking:
            positions[i] += 1
    return columns


def _floors(scene: Scene) -> dict[str, int]:
    """For each group, the oldest call that is known for every rank whose record has lost its start."""
    floors: dict[str, int] = {}
    for log in scene.ranks.values():
        first: dict[str, int] = {}
        for call in log.calls:
            if call.takes_slot:
                first.setdefault(_name(call.group), call.index)
        for name, index in first.items():
            floors[name] = max(floors.get(name, 0), index)
    for call in (*scene.diverged.values(), *(pending.call for pending in scene.pending.values())):
        if call.takes_slot:
            floors[_name(call.group)] = min(floors.get(_name(call.group), 0), call.index)
    return floors


def _name(group: Group) -> str:
    return f"{group.name}/{group.incarnation}/{group.backend}"


def _events(scene: Scene, log: RankLog, floors: dict[str, int]) -> list[Event]:
    calls = list(log.calls)
    if any(floors.values()):
        early = (
            i for i, call in enumerate(calls) if call.takes_slot and call.index < floors[_name(call.group)]
        )
        calls = calls[max(early, default=-1) + 1 :]
    diverged, pending = scene.diverged.get(log.rank), scene.pending.get(log.rank)
    waited = [pending.call] if pending else []
    waited += [] if log.gone else [wait.call for wait in log.waits.values()]
    events = [Event(call, call is diverged, call in waited) for call in calls]
    times = reversed(scene.fault_times.get(log.rank, ()))
    latest: dict[int, tuple[int, Firing]] = {}  # a fault that goes on firing is marked where it began
    for firing in reversed(log.firings):
        time = next(times, 0.0)
        latest[firing.number] = (sum(call.time <= time for call in calls), firing)
    for position, firing in sorted(latest.values(), key=lambda placed: placed[0], reverse=True):
        events.insert(position, Event(firing))
    return events


def _pairings(lanes: list[Lane]) -> list[list[Hashable]]:
    """A key for each event. Groups that do the same job side by side, as the rows of a mesh do, share keys."""
    roles: dict[Group, int] = {}
    taken: list[tuple[int, set[int]]] = []  # each role's first site, and the members of its groups

    def key(event: Event) -> Hashable:
        call = event.what
        if isinstance(call, Firing):
            return ("fault", call.number)
        if not call.takes_slot:
            return min(id(call), id(call.partner or call))
        if call.group not in roles:
            site, members = call.site.identity, call.group.members
            fits = (
                i for i, (first, ranks) in enumerate(taken) if first == site and ranks.isdisjoint(members)
            )
            role = roles[call.group] = next(fits, len(taken))
            taken.extend([(site, set())] if role == len(taken) else [])
            taken[role][1].update(members)
        return (roles[call.group], call.index)

    return [[key(event) for event in lane.events] for lane in lanes]
