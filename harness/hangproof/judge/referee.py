"""Check each slot once as the history grows, and keep the history bounded."""

from __future__ import annotations

from hangproof.judge import alignment
from hangproof.judge.matching import Mismatch, are_alike, is_settled, mismatch_in
from hangproof.model.history import KEPT_CALLS, Call, History
from hangproof.model.operations import Group

_AROUND = 256


class Referee:
    def __init__(self, history: History) -> None:
        self.history = history
        self.swap: tuple[Call, Call] | None = None  # the first two calls that were paired out of order
        self._checked: dict[Group, int] = {}  # every member's call matches in the slots below this
        self._recorded: dict[Group, list[int]] = {}  # the members that this holds for

    def mismatches(self) -> list[Mismatch]:
        """The first slot of each group whose calls cannot match, oldest first."""
        found = [mismatch for group in self.history.slots if (mismatch := self._advance(group))]
        return sorted(found, key=lambda mismatch: mismatch.one.time)

    def is_blocked_by(self, mismatch: Mismatch) -> bool:
        """Whether this slot, or one after it, holds calls that will wait for each other for ever."""
        group = mismatch.one.group
        later = (index for index in self.history.slots[group] if index >= mismatch.one.index)
        return any((found := mismatch_in(self.history, group, index)) and found.blocks for index in later)

    def first_swap(self) -> tuple[Call, Call] | None:
        for group in self.history.slots:
            self._look_for_swap(group, KEPT_CALLS * 3)
        return self.swap

    def _advance(self, group: Group) -> Mismatch | None:
        history, slots = self.history, self.history.slots[group]
        members = [rank for rank in history.present(group) if not history.ranks[rank].gap]
        if members != self._recorded.get(group):
            self._recorded[group], self._checked[group] = members, min(slots, default=0)
        index = checked = self._checked[group]
        if any(history.ranks[rank].wrapped for rank in members):
            known = [[i for i, calls in slots.items() if rank in calls] for rank in members]
            index = checked = max(checked, *(min(indexes, default=0) for indexes in known))
        mismatch, everyone = None, set(members)
        while len(calls := slots.get(index, {})) >= min(2, len(members) or 1):
            if are_alike(calls.values()):
                full = calls.keys() >= everyone
            elif mismatch := mismatch_in(history, group, index):
                break
            else:
                full = all(rank in calls and is_settled(history, calls[rank]) for rank in members)
            checked += full and checked == index
            index += 1
        self._checked[group] = checked
        if mismatch is None and len(slots) > 2 * KEPT_CALLS and checked - min(slots) > 1.5 * KEPT_CALLS:
            self._look_for_swap(group, checked - min(slots) - KEPT_CALLS)
            history.slots[group] = {i: calls for i, calls in slots.items() if i >= checked - KEPT_CALLS}
        elif mismatch and len(slots) > 2 * KEPT_CALLS:  # a watched job may go on after it
            newest = max(slots)
            history.slots[group] = {
                i: calls
                for i, calls in slots.items()
                if -KEPT_CALLS <= i - index <= _AROUND or newest - i <= _AROUND
            }
        return mismatch

    def _look_for_swap(self, group: Group, length: int) -> None:
        leader = min(self.history.present(group), default=0)
        suspects = {
            rank
            for calls in self.history.slots[group].values()
            if (first := calls.get(leader))
            for rank, call in calls.items()
            if call.site.identity != first.site.identity
        }
        for rank in sorted(suspects) if self.swap is None and group.backend else ():
            a, b = alignment.sequences(self.history, group, (leader, rank))
            at = alignment.first_silent_swap(self.history.sources, a, b, length)
            if at is not None:
                self.swap = (a[at], b[at])
                return
