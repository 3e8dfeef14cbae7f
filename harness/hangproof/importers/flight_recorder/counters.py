"""Match a dump's counters to its groups. They say how far a rank has got where the dump has no entry to show it."""

from __future__ import annotations

from hangproof.importers.flight_recorder.dump import Dump
from hangproof.importers.flight_recorder.entry import Entry
from hangproof.model.operations import Group


def enqueued(
    dumps: dict[int, Dump], entries: dict[int, list[Entry]], groups: dict[int, dict[tuple[str, str], Group]]
) -> dict[Group, dict[int, int]]:
    """How many collectives each member has enqueued, on the groups whose counters show that."""
    creations: dict[Group, dict[int, int]] = {}
    first: dict[Group, int] = {}  # the number that the counters give to a group's first call
    with_messages = set()
    for rank, own in entries.items():
        for entry in {entry.kind.creation: entry for entry in own}.values():
            group = groups[rank][entry.kind.group, entry.kind.backend]
            creations.setdefault(group, {})[rank] = entry.kind.creation
            first[group] = int(entry.kind.is_self_recorded)
            if entry.message:
                with_messages.add(group)
    guessed = {rank: _creations_by_order(dump) for rank, dump in dumps.items()}
    counted: dict[Group, dict[int, int]] = {}
    for group, known in creations.items():
        if group in with_messages or group.backend == "gloo":
            continue
        for rank in (rank for rank in group.members if rank in dumps):
            creation = known.get(rank, guessed[rank].get(group.name, -1))
            found = dumps[rank].counters.get(creation)
            if found and found.enqueued >= 0:  # with TORCH_NCCL_BLOCKING_WAIT they stay at -1
                counted.setdefault(group, {})[rank] = found.enqueued + 1 - first[group]
    return counted


def _creations_by_order(dump: Dump) -> dict[str, int]:
    """Counters have a number that is the rank's own, and groups a name. torch gives both by counting."""
    names = list(dump.members)
    if len(names) != len(dump.counters) or not all(name.isdecimal() for name in names):
        return {}
    guess = dict(zip(sorted(names, key=int), sorted(dump.counters), strict=True))
    return guess if all(guess.get(entry.kind.group) == entry.kind.creation for entry in dump.entries) else {}
