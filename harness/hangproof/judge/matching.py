"""Whether the calls that share a slot can match."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from hangproof.model.history import Call, History, State
from hangproof.model.operations import UNKNOWN, Group

_BYTE_TYPES = ("uint8", "int8")


class Mismatch(NamedTuple):
    one: Call
    other: Call
    what: str  # "operation", "root", "dtype", "size" or "reduce op"

    @property
    def blocks(self) -> bool:
        """Whether the calls wait for each other for ever. The other kinds abort or return wrong data."""
        return self.what in ("operation", "root")


def difference(one: Call, other: Call) -> str | None:
    """What stops two calls from matching. Shapes may differ: only the number of elements counts."""
    a, b = one.operation, other.operation
    if a.op != b.op:
        return "operation"
    if a.peer != b.peer:
        return "root"
    sized = UNKNOWN not in (one.count, other.count)
    if a.dtype != b.dtype:
        copies_bytes = "reduce" not in a.op
        if not (copies_bytes and (a.dtype in _BYTE_TYPES or b.dtype in _BYTE_TYPES)):
            return "dtype"
    if sized and one.count * a.itemsize != other.count * b.itemsize:
        return "size"
    return "reduce op" if a.reduce_op and b.reduce_op and a.reduce_op != b.reduce_op else None


def is_settled(history: History, call: Call) -> bool:
    """torch may yet reject a call that has only been made, and a rejected call takes no slot."""
    log = history.ranks[call.rank]
    if call.state != State.CALLED or log.gone:
        return True
    if call.group.queues and call.op != "barrier":  # it only waits for its group to connect
        return False
    return any(wait.call is call and wait.is_blocking for wait in log.waits.values())  # as barriers may


def are_alike(calls: Collection[Call]) -> bool:
    """A quick test that most slots pass: torch has accepted every call, and their arguments are the same."""
    first, called = next(iter(calls)), State.CALLED
    operation, count = first.operation, first.count
    return not [c for c in calls if c.operation is not operation or c.count != count or c.state is called]


def mismatch_in(history: History, group: Group, index: int) -> Mismatch | None:
    calls = [call for _, call in sorted(history.slot(group, index).items()) if is_settled(history, call)]
    sized = max(calls, key=lambda call: call.count != UNKNOWN, default=None)
    found = [Mismatch(sized, call, what) for call in calls if sized and (what := difference(sized, call))]
    return max(found, key=lambda mismatch: mismatch.blocks, default=None)
