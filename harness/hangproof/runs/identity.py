"""Sort ledgers into attempts: the processes that formed, or set out to form, one default group."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import NamedTuple

from hangproof.ledger import plain_files, records

MAX_WORLD_SIZE = 1 << 16
_HEADER_BYTES = 4 << 20
_STAGES = ("expected", "joining", "joined")


class Seat(NamedTuple):
    """What a ledger says of its process. `rank/seats.py` explains the stages."""

    stem: str
    folder: str  # of the supervisor that watches it
    rank: int
    world_size: int  # 0 if it is not known yet
    pid: int = 0
    stage: str = "joined"
    job: str = ""
    ticket: int = 0
    address: str = ""
    host: str = ""
    parent: int = 0
    opened: int = 0  # by its own node's clock
    node: int | None = None
    per_node: int | None = None
    restart: int | None = None
    only: bool = False  # no other process will take this seat in this attempt


Seating = dict[int, Seat]


def read_seat(stem: str, folder: str) -> Seat | None:
    fields: dict[str, object] = {}
    try:
        for line in plain_files.read(stem + records.DEFINITIONS, _HEADER_BYTES).split(b"\n")[:-1]:
            if b'"kind": "process"' in line:
                fields.update(json.loads(line))
        seat = Seat(stem, folder, **{name: fields[name] for name in Seat._fields[2:] if name in fields})  # type: ignore[arg-type]
    except (OSError, ValueError, TypeError, RecursionError):
        return None
    numbers = (
        seat.rank,
        seat.world_size,
        seat.pid,
        seat.ticket,
        seat.opened,
        seat.node or 0,
        seat.per_node or 0,
    )
    if not all(type(number) is int and number >= 0 for number in numbers) or seat.stage not in _STAGES:
        return None
    in_range = seat.rank < (seat.world_size or MAX_WORLD_SIZE) <= MAX_WORLD_SIZE
    return seat if in_range and all(type(text) is str for text in (seat.job, seat.address)) else None


def size_of(seating: Seating) -> int:
    return max(max(seat.world_size, seat.rank + 1) for seat in seating.values())


def attempts(seats: Iterable[Seat]) -> list[Seating]:
    """Oldest first. Only tickets and one node's own clock give an order: nodes' clocks differ."""
    seats = list(seats)
    found: list[Seating] = []
    latest: dict[str, Seating] = {}
    for seat in sorted((seat for seat in seats if seat.job), key=lambda seat: seat.ticket):
        if not (seat.job in latest and _fits(seat, latest[seat.job])):  # a store may outlive a restart
            found.append({})
            latest[seat.job] = found[-1]
        latest[seat.job][seat.rank] = seat
    found = _in_order(found)
    early: list[Seating] = []
    rest = (seat for seat in seats if not seat.job)
    for seat in sorted(rest, key=lambda seat: (seat.stage != "expected", seat.opened), reverse=True):
        fitting = [seating for seating in (*reversed(found), *early) if _fits(seat, seating)]
        fitting = [seating for seating in fitting if _could_be_meant(seat, seating)]
        home = max(fitting, key=lambda seating: _likeness(seat, seating), default=None)
        if home is None:
            (early if seat.stage == "expected" else found).append(home := {})
        home[seat.rank] = seat
    # Any program may run with rank variables, such as a launcher under srun. It counts only if none joins.
    restarts = max((seat.restart or 0 for seating in found for seat in seating.values()), default=-1)
    kept = [
        s for s in early if (restart := next(iter(s.values())).restart) is not None and restart != restarts
    ]
    return _in_order([*found, *(kept or ([] if found else early[:1]))])


def _fits(seat: Seat, seating: Seating) -> bool:
    # Those that fit agree on these, so one speaks for all.
    size = next((other.world_size for other in seating.values() if other.world_size), 0)
    neighbour = next((other for other in reversed(seating.values()) if other.folder == seat.folder), seat)
    same_size = seat.world_size == size or not (seat.world_size or seat.rank >= size > 0)
    return same_size and seat.rank not in seating and neighbour.restart == seat.restart


def _could_be_meant(seat: Seat, seating: Seating) -> bool:
    """A process that has no ticket must not be taken for a rank of another job on its machine."""
    neighbours = (other for other in seating.values() if other.folder == seat.folder)
    if seat.stage == "joined":  # its store gives no tickets
        return not next(iter(seating.values())).job  # seats with tickets are placed first
    return not seat.only or all(other.parent == seat.parent for other in neighbours if other.only)


def _likeness(seat: Seat, seating: Seating) -> tuple[bool, bool]:
    others = seating.values()
    return any(o.address == seat.address for o in others), any(o.parent == seat.parent for o in others)


def _in_order(found: list[Seating]) -> list[Seating]:
    folders = [folder for seating in found for folder in {seat.folder for seat in seating.values()}]
    clock = max(sorted(set(folders)), key=folders.count, default="")

    def order(seating: Seating) -> tuple[float, int]:
        opened = [seat.opened for seat in seating.values() if seat.folder == clock]
        return min(opened, default=float("inf")), min(seat.ticket for seat in seating.values())

    return sorted(found, key=order)
