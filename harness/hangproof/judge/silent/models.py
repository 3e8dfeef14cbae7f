"""Match the ranks' records of one model."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

from hangproof import frameworks
from hangproof.model.history import Call, History
from hangproof.model.replicas import Ranks, Replica

_AVERAGING_OPS = ("all_reduce", "broadcast", "reduce_scatter")


@dataclass(frozen=True)
class SharedModel:
    history: History
    copies: dict[int, Replica]  # by rank, lowest first

    @property
    def first(self) -> Replica:
        return next(iter(self.copies.values()))

    @property
    def is_meant_to_differ(self) -> bool:
        return any(copy.styles for copy in self.copies.values())

    @cached_property
    def own_calls(self) -> list[Call]:
        """One rank's calls that could average weights or gradients, and that no framework's layer has made."""
        calls = self.history.ranks[next(iter(self.copies))].known_calls
        calls = [call for call in calls if call.op in _AVERAGING_OPS and "float" in call.operation.dtype]
        sites = {call.site.identity: call.site for call in calls}
        own = {identity for identity, site in sites.items() if not frameworks.hidden_call(site.stack)}
        return [call for call in calls if call.site.identity in own]

    @cached_property
    def is_averaged_by_hand(self) -> bool:
        """Whether, between some two steps, those calls moved as much as the whole model.

        Single numbers alone do not count, as a job may reduce a metric in each of many batches.
        """
        moved: Counter[int] = Counter()
        for call in self.own_calls:
            moved[call.step] += call.count if call.count > 1 else 0
        single = Counter(call.step for call in self.own_calls if call.count == 1)
        return any(0 < size >= self.first.elements - single[step] for step, size in moved.items())


def shared_models(history: History) -> list[SharedModel]:
    """The ranks of a group wrap their models in one order, or DDP's constructor would not have matched."""
    found: dict[tuple[Ranks, int], dict[int, Replica]] = defaultdict(dict)
    for rank, log in sorted(history.ranks.items()):
        counts: Counter[Ranks] = Counter()
        for model in log.training.models.values():
            found[model.data_ranks, counts[model.data_ranks]][rank] = model
            counts[model.data_ranks] += 1
    return [SharedModel(history, copies) for copies in found.values() if len(copies) > 1]


def alike(values: Mapping[int, Hashable]) -> list[Ranks]:
    """The ranks that have each value, the largest set first."""
    sets: dict[Hashable, list[int]] = defaultdict(list)
    for rank, value in values.items():
        sets[value].append(rank)
    return sorted(map(tuple, sets.values()), key=len, reverse=True)


def odd_ones(sets: Iterable[Ranks]) -> Ranks:
    """The ranks outside the majority, or all of them if there is none."""
    largest, *rest = sets
    others = [rank for each in rest for rank in each]
    return tuple(sorted(others if len(largest) > len(others) else [*largest, *others]))
