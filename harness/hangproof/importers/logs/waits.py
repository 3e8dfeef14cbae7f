"""Join all that a rank says of one wait: the timeout, its counters, its stack, and each repeat of those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from hangproof.importers.logs.events import CallStack, Event
from hangproof.model.logs import Counters, Wait

_MOST_UNKNOWN, _MOST_GROUPS = 4096, 16


def joined(events: Sequence[Event]) -> list[Wait]:
    """Each rank's earliest wait on each group, and the waits whose ranks are not known."""
    by_rank: dict[int | None, list[Event]] = defaultdict(list)
    for event in events:
        if isinstance(event.message, Wait | Counters | CallStack):
            by_rank[event.message.rank].append(event)
    unknown = by_rank.pop(None, [])
    waits = [wait for own in by_rank.values() for wait in _of_one_rank(own)]
    known = {_identity(e.message) for own in by_rank.values() for e in own if isinstance(e.message, Wait)}
    for event in unknown[:_MOST_UNKNOWN]:
        wait = event.message
        # C++ repeats the error as it ends the process, and without the rank's tag.
        if isinstance(wait, Wait) and (wait.group_rank is None or _identity(wait) not in known):
            known.add(_identity(wait))
            waits.append(wait)
    return _with_groups(waits)


def _with_groups(waits: list[Wait]) -> list[Wait]:
    """Up to torch 2.13, a timeout's first line has no group. If its second is lost, the peers' lines may tell."""
    groups: dict[int | None, set[str]] = defaultdict(set)
    for wait in waits:
        groups[wait.seq].update(filter(None, [wait.group]))
    taken = {(wait.group, wait.group_rank) for wait in waits}
    for index, wait in enumerate(waits):
        if not wait.group and wait.seq is not None and len(groups[wait.seq]) == 1:
            group = min(groups[wait.seq])
            waits[index] = wait if (group, wait.group_rank) in taken else replace(wait, group=group)
    return waits


def _identity(wait: Wait) -> tuple[int | None, int | None]:
    return wait.group_rank, wait.seq


def _of_one_rank(events: list[Event]) -> list[Wait]:
    # What a rank says first and itself is worth most.
    ordered = sorted(events, key=lambda event: (event.is_hearsay, event.is_repeat))
    said = [event.message for event in ordered if isinstance(event.message, Wait)]
    counters = [event.message for event in events if isinstance(event.message, Counters)][: 4 * _MOST_GROUPS]
    groups: dict[int | None, str] = {
        wait.seq: wait.group for wait in reversed(said) if wait.group and wait.seq is not None
    }
    earliest: dict[str, Wait] = {}
    for wait in said:
        if wait.seq is not None or wait.group:
            group = wait.group or groups.get(wait.seq) or _group_at(counters, wait.seq)
            if group not in earliest or _is_earlier(wait, earliest[group]):
                earliest[group] = replace(wait, group=group)
    for each in counters:
        if each.completed < each.enqueued and each.group not in earliest and "" not in earliest:
            earliest[each.group] = Wait(
                quote=each.quote, rank=each.rank, group=each.group, group_rank=each.group_rank,
                ending="none", seq=each.completed + 1, backend="nccl",
            )  # fmt: skip
    waits = list(earliest.values())[:_MOST_GROUPS]
    if not waits or (all(wait.ending == "none" for wait in waits) and any(w.ending != "none" for w in said)):
        waits = sorted(said, key=lambda wait: wait.ending == "none")[:1]
    stacks = [e.message for e in events if isinstance(e.message, CallStack | Wait) and e.message.stack]
    if waits and stacks and not waits[0].stack:
        first = stacks[0]
        op = waits[0].op or (first.op if isinstance(first, Wait) else "")
        waits[0] = replace(waits[0], stack=first.stack, op=op)
    return waits


def _group_at(counters: Sequence[Counters], seq: int | None) -> str:
    return next((each.group for each in counters if each.completed < (seq or 0) <= each.enqueued), "")


def _is_earlier(wait: Wait, other: Wait) -> bool:
    """Calls behind a stuck one time out too, and not always in their order."""
    if not wait.op or wait.seq is None or wait.is_p2p or other.is_p2p:
        return bool(wait.op) and not other.op
    return other.seq is None or wait.seq < other.seq or (wait.seq == other.seq and not other.op)
