"""Which rank of which attempt a ledger is of. An attempt is the processes that set out to form one default group."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import Any, NamedTuple

from hangproof.ledger import plain_files, records

MAX_WORLD_SIZE = 1 << 16
_HEADER_BYTES = 4 << 20
_STAGES = ("expected", "joining", "joined")
_NAMES_ON_DISK = {"join_order": "ticket", "is_sole": "only"}


class RankIdentity(NamedTuple):
    """What a ledger says of its process."""

    stem: str  # the path of the ledger's files, without their suffixes
    folder: str  # of the supervisor that watches it
    rank: int
    world_size: int  # 0 if it is not known yet
    pid: int = 0
    stage: str = "joined"  # "expected" if it only has a rank's variables, "joining" in init_process_group
    job: str = ""  # a random name, which all ranks got from the job's store
    join_order: int = 0  # from a counter in that store
    address: str = ""
    host: str = ""
    parent: int = 0
    opened: int = 0  # by its own node's clock
    node: int | None = None
    per_node: int | None = None
    restart: int | None = None
    max_restarts: int | None = None
    is_sole: bool = False  # no other process will be this rank in this attempt
    in_notebook: bool = False  # an interactive session has forked it

    @property
    def name(self) -> str:
        return os.path.basename(self.stem)


Members = dict[int, RankIdentity]  # of one attempt, by rank


def read_identity(stem: str, folder: str) -> RankIdentity | None:
    """None if the ledger has no header, or one that makes no sense."""
    stored: dict[str, Any] = {}
    try:
        for line in plain_files.read(stem + records.DEFINITIONS, _HEADER_BYTES).split(b"\n")[:-1]:
            if b'"kind": "process"' in line:
                stored.update(json.loads(line))
        keys = {name: _NAMES_ON_DISK.get(name, name) for name in RankIdentity._fields[2:]}
        found = RankIdentity(
            stem, folder, **{name: stored[key] for name, key in keys.items() if key in stored}
        )
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    numbers = [found.rank, found.world_size, found.pid, found.join_order, found.opened]
    numbers += [found.node or 0, found.per_node or 0, found.restart or 0, found.max_restarts or 0]
    is_valid = (
        all(type(number) is int and number >= 0 for number in numbers)
        and all(type(text) is str for text in (found.job, found.address))
        and found.stage in _STAGES
        and found.rank < (found.world_size or MAX_WORLD_SIZE) <= MAX_WORLD_SIZE
    )
    return found if is_valid else None


def world_size_of(members: Members) -> int:
    return max(max(member.world_size, member.rank + 1) for member in members.values())


def group_into_attempts(identities: Iterable[RankIdentity]) -> list[Members]:
    """Oldest first. Only the store's counter and one node's own clock give an order: nodes' clocks differ."""
    identities = list(identities)
    attempts: list[Members] = []
    latest: dict[str, Members] = {}
    for process in sorted((p for p in identities if p.job), key=lambda p: p.join_order):
        # A store may outlive a restart, so one name may stand for several attempts.
        if not (process.job in latest and _fits(process, latest[process.job])):
            attempts.append({})
            latest[process.job] = attempts[-1]
        latest[process.job][process.rank] = process
    attempts = _in_order(attempts)

    # The others have not reached the store. Each goes to the attempt that it is most like, the newest first.
    only_expected: list[Members] = []
    rest = (p for p in identities if not p.job)
    for process in sorted(rest, key=lambda p: (p.stage != "expected", p.opened), reverse=True):
        fitting = [
            m for m in (*reversed(attempts), *only_expected) if _fits(process, m) and _may_join(process, m)
        ]
        members = max(fitting, key=lambda members: _likeness(process, members), default=None)
        if members is None:
            (only_expected if process.stage == "expected" else attempts).append(members := {})
        members[process.rank] = process

    # Any program may run with rank variables, such as a launcher under srun. It counts only if none joins.
    restarts = max((p.restart or 0 for members in attempts for p in members.values()), default=-1)
    restarted = [m for m in only_expected if next(iter(m.values())).restart not in (None, restarts)]
    return _in_order([*attempts, *(restarted or ([] if attempts else only_expected[:1]))])


def _fits(process: RankIdentity, members: Members) -> bool:
    # The members agree on these, so one speaks for all.
    size = next((other.world_size for other in members.values() if other.world_size), 0)
    neighbour = next(
        (other for other in reversed(members.values()) if other.folder == process.folder), process
    )
    same_size = process.world_size == size or not (process.world_size or process.rank >= size > 0)
    return same_size and process.rank not in members and neighbour.restart == process.restart


def _may_join(process: RankIdentity, members: Members) -> bool:
    """A process that has not reached the store must not be taken for a rank of another job on its machine."""
    if process.stage == "joined":  # its store gives no names
        return not next(iter(members.values())).job  # members with names are placed first
    neighbours = (other for other in members.values() if other.folder == process.folder and other.is_sole)
    return not process.is_sole or all(other.parent == process.parent for other in neighbours)


def _likeness(process: RankIdentity, members: Members) -> tuple[bool, bool]:
    others = members.values()
    return any(o.address == process.address for o in others), any(o.parent == process.parent for o in others)


def _in_order(attempts: list[Members]) -> list[Members]:
    """By the clock of the node that took part in the most of them."""
    folders = [folder for members in attempts for folder in {p.folder for p in members.values()}]
    node = max(sorted(set(folders)), key=folders.count, default="")

    def order(members: Members) -> tuple[float, int]:
        opened = [p.opened for p in members.values() if p.folder == node]
        return min(opened, default=float("inf")), min(p.join_order for p in members.values())

    return sorted(attempts, key=order)
