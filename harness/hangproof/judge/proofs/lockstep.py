"""Find the queued calls that no device can be stuck in, without unpacking them.

Ranks are *in lockstep* for as long as each one's nth queued call is a collective, and is paired with the nth of its
peers. A device waits only for calls that its host has made, so nobody's nth call is held up by a later one. They all
finish, from the first to the last, and only the calls after them have to be played through.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import compress, count
from operator import ne

from hangproof.model.history import Call, History
from hangproof.model.operations import Group
from hangproof.model.packed_history import PackedCalls, PackedHistory

_NOT_QUEUED, _MESSAGE = -1, -2


def calls_after(history: History) -> Mapping[int, Iterable[Call]]:
    """Each rank's calls, less some or all of those in lockstep."""
    logs = {rank: log.calls for rank, log in history.ranks.items()}
    packed = {rank: calls for rank, calls in logs.items() if isinstance(calls, PackedCalls) and calls}
    has_queued = any(log.has_queued and not log.gone for log in history.ranks.values())
    if not (isinstance(history, PackedHistory) and has_queued and packed):
        return logs
    roles: dict[int, dict[Group, int]] = {rank: {} for rank in packed}
    orders = {rank: _order(calls, roles[rank]) for rank, calls in packed.items()}
    distinct = set(orders.values())  # most ranks have the same
    length = _length(history, [[role for role in order if role != _NOT_QUEUED] for order in distinct], roles)
    starts = {order: _index_of(order, length) for order in distinct}
    rest = {rank: calls.after(starts[orders[rank]]) for rank, calls in packed.items()}
    return {**logs, **rest}


def _order(calls: PackedCalls, roles: dict[Group, int]) -> tuple[int, ...]:
    """The *role* of each call's group: its place among the rank's groups, which is the same all over a mesh."""

    def role_of(call: Call) -> int:
        if not call.group.queues:
            return _NOT_QUEUED
        return roles.setdefault(call.group, len(roles)) if call.is_collective else _MESSAGE

    return calls.classify(role_of)


def _length(history: PackedHistory, orders: list[list[int]], roles: dict[int, dict[Group, int]]) -> int:
    """For how many queued calls the ranks are in lockstep."""
    common = min(orders, key=len)
    for order in orders:
        if order[: len(common)] != common:
            common = common[: next(compress(count(), map(ne, common, order)))]
    unshared = {_MESSAGE}
    for group in (group for group in history.columns if group.queues):
        columns = history.columns[group]
        own_roles = {roles.get(rank, {}).get(group) for rank in {*columns, *history.present(group)}}
        if len(own_roles) > 1 or len({column.first for column in columns.values()}) > 1:
            unshared.update(role for role in own_roles if role is not None)
    return next(compress(count(), map(unshared.__contains__, common)), len(common))


def _index_of(order: tuple[int, ...], queued: int) -> int:
    """That of the call which has this many queued ones before it."""
    index = queued
    while lacking := queued - (index - order[:index].count(_NOT_QUEUED)):
        index += lacking
    return index
