"""What the recorder keeps about process groups, and about the calls made on them."""

from __future__ import annotations

import weakref
from collections import Counter
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NamedTuple, Tuple  # noqa: UP035

from hangproof.model.operations import Group

if TYPE_CHECKING:
    from hangproof.rank.record.accelerators import Accelerator

# The number of a call's CALLED record, and its timeout in milliseconds. A plain tuple is the quickest to make.
Pending = Tuple[Any, ...]  # noqa: UP006  Python 3.8 loads this too.
DEFAULT_TIMEOUT_MS = 30 * 60 * 1000


def milliseconds(timeout: object) -> int:
    return max(int(timeout.total_seconds() * 1000), 0) if isinstance(timeout, timedelta) else 0


class GroupState:
    """This rank's progress in one group, on one backend."""

    __slots__ = (
        "accelerator",
        "connected",
        "group",
        "has_blocking_wait",
        "next_sequence",
        "operations",
        "queues",
        "timeout_ms",
    )

    def __init__(self, group: Group, timeout_ms: int) -> None:
        self.group = group
        self.timeout_ms = timeout_ms
        self.next_sequence = 0
        self.queues = group.queues
        self.accelerator: Accelerator | None = None  # if it queues
        self.has_blocking_wait = False  # it queues, and yet the job has asked for waits that block
        self.connected = False  # its backend queues calls, and has accepted one
        self.operations: dict[tuple[object, ...], int] = {}  # their ids in the ledger, by their arguments

    def set_timeout(self, timeout_ms: int) -> None:
        if timeout_ms != self.timeout_ms and self.operations:
            # A queued operation is defined with its timeout. One is kept, by which records name the group.
            self.operations = {(): next(iter(self.operations.values()))}
        self.timeout_ms = timeout_ms


class HandBuilt(NamedTuple):
    backend: weakref.ref[Any]
    state: GroupState
    is_in_doubt: bool  # its members are not known here, though they may be to the others


class KnownGroups:
    """The process groups of one ledger. It keeps none of them alive."""

    def __init__(self) -> None:
        self.states: list[GroupState] = []
        # By the id of a ProcessGroup, and then by the type of device.
        self.by_id: dict[int, tuple[weakref.ref[Any], dict[str, GroupState | None]]] = {}
        self.forming: dict[tuple[str, tuple[int, ...]], GroupState] = {}  # by name and members
        self.formed_earlier: dict[tuple[str, tuple[int, ...]], int] = {}  # how often, before an `exec`
        self.incarnations: Counter[tuple[str, tuple[int, ...], str]] = Counter()
        self.hand_built: dict[int, HandBuilt] = {}  # by the id of a backend
        self.built = 0  # how many of those there have been
        self.job = ""  # under `watch`, the name that all the ranks got from the job's store
        self.store: GroupState | None = None  # for waits on a Store, which belong to no group
        self.next_name = "0"
        self.address = ""  # where the default group that is being formed meets
        self.alone_as: int | None = None  # this rank, while its default group has one member

    def by_device(self, group: Any) -> dict[str, GroupState | None]:
        known = self.by_id.get(id(group))
        if known is None or known[0]() is not group:
            known = self.by_id[id(group)] = (weakref.ref(group), {})
        return known[1]

    def members(self, ranks: Any) -> tuple[int, ...]:
        return tuple(ranks) if self.alone_as is None else (self.alone_as,)


class CallArguments(NamedTuple):
    """Enough to record a call later, as when a CUDA graph replays it."""

    group_state: GroupState
    operation: int
    elements: int
    op: str
    is_sync: bool
