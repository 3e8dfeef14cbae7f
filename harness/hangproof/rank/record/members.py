"""Find out which of the job's ranks are in a group that it builds by hand, as in `ProcessGroupGloo(store, 0, 2)`.

Such a group knows only its own numbering, and has no name. So each member signs in at the group's store before it
connects, and reads the list afterwards. No call on the store waits. Watched processes load this, on Python 3.8 too.
"""

from __future__ import annotations

import contextlib
import json
import sys
import traceback
from typing import Any, NamedTuple

BACKENDS = {"ProcessGroupGloo": "gloo", "ProcessGroupNCCL": "nccl"}  # by the name of the class
_OTHER_BUILDERS = ("torch.distributed.distributed_c10d", "torch.distributed.rpc", "hangproof.rank.queued")


class Building(NamedTuple):
    """The first arguments of a backend's constructor."""

    store: Any
    rank: int  # in the group
    size: int


class Member(NamedTuple):
    job: str  # empty if the process does not know which it belongs to
    rank: int  # in that job
    number: int  # of the groups that it has built, this one included


class Members(NamedTuple):
    job: str = ""
    ranks: tuple[int, ...] = ()  # in the group's order; empty unless all are known, and of one job
    number: int = 0  # the same in all of them, to name the group by


def backend_classes() -> list[type]:
    """Those of `BACKENDS` that this build of torch has."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    return [getattr(c10d, name) for name in BACKENDS if hasattr(c10d, name)]


def by_hand(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Building | None:
    """None if the backend is built for torch or our test backend, or if torch will refuse these arguments."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(sys._getframe()))
    if any(str(module).startswith(_OTHER_BUILDERS) for module in modules):
        return None
    try:
        store, rank, size = (
            args[at] if at < len(args) else kwargs[name] for at, name in enumerate(Building._fields)
        )
        building = Building(store, rank.__index__(), size.__index__())
    except (KeyError, AttributeError, TypeError):
        return None
    is_a_store = isinstance(store, sys.modules["torch.distributed"].Store)
    return building if is_a_store and 0 <= building.rank < building.size else None


class SignIn:
    """One process's entry in the list of a group's members."""

    def __init__(self, building: Building, own: Member) -> None:
        self._building, self._own = building, own
        self._prefix = (
            ""  # stays empty if the store cannot keep a list, as one that is written in Python may not
        )
        with contextlib.suppress(Exception):
            prefix = f"hangproof/built/{building.size}/{self._count(1)}"  # one store may serve groups in turn
            building.store.set(f"{prefix}/{building.rank}", json.dumps(own))
            self._prefix = prefix

    def withdraw(self) -> None:
        """The group could not be built. Another try takes its place."""
        if self._prefix:
            with contextlib.suppress(Exception):
                self._count(-1)

    def read(self, may_assume: bool) -> Members | None:
        """The members, as all of them have it. None if the store has gone, and the others may know more.

        NCCL, and gloo in its lazy mode, wait for nobody as they are built. So the list may have holes, and the first to
        read it decides for all. `may_assume` lets it take the group for the whole job, in the job's own order.
        """
        if not self._prefix:
            return Members()
        try:
            proposal = json.dumps(self._propose(may_assume))
            job, ranks, number = json.loads(self._building.store.compare_set(self._prefix, "", proposal))
        except Exception:
            return None
        if not ranks or job != self._own.job:
            return Members()
        return Members(job, tuple(ranks), number) if ranks[self._building.rank] == self._own.rank else None

    def _propose(self, may_assume: bool) -> Members:
        (store, rank, size), own = self._building, self._own
        keys = [f"{self._prefix}/{each}" for each in range(size)]
        if not own.job:
            return Members()
        if not store.check(keys):
            is_assumed = may_assume and rank == own.rank
            return Members(own.job, tuple(range(size)), own.number) if is_assumed else Members()
        members = [Member(*json.loads(entry)) for entry in store.multi_get(keys)]
        ranks = tuple(member.rank for member in members)
        are_ranks = all(member.job == own.job for member in members) and len(set(ranks)) == size
        return Members(own.job, ranks, members[0].number) if are_ranks else Members()

    def _count(self, step: int) -> int:
        store, rank, size = self._building
        return int(store.add(f"hangproof/built/{size}/by/{rank}", step))
