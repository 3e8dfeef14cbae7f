"""A metric that decides on checkpoints or on stopping, and that differs between the ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from hangproof.judge.places import places_of
from hangproof.judge.silent.models import alike, odd_ones
from hangproof.model.causes import UnsyncedMetric
from hangproof.model.findings import Finding
from hangproof.model.frames import innermost_user_frame
from hangproof.model.history import History
from hangproof.model.replicas import MetricSum
from hangproof.model.verdict import Outcome


def differing(history: History) -> Iterator[Finding]:
    by_name: dict[str, dict[int, dict[int, MetricSum]]] = defaultdict(lambda: defaultdict(dict))
    for rank, log in sorted(history.ranks.items()):
        for (name, nth), found in log.training.metrics.items():
            by_name[name][nth][rank] = found
    for name, readings in by_name.items():
        compared = [(own, alike({rank: each.sum for rank, each in own.items()})) for own in readings.values()]
        apart = [(own, sets) for own, sets in compared if sets[1:]]
        # Ranks that each compute the whole metric may differ in its last bits, and now and then round differently.
        if apart and len(apart) >= len(compared) / 10:
            own, sets = apart[0]
            culprits = odd_ones(sets)
            first = own[culprits[0]]
            evidence = UnsyncedMetric(name, first.callback, tuple(sets), first.step)
            places = places_of([(culprits[0], innermost_user_frame(first.stack))])
            yield Finding(Outcome.DESYNC, evidence, True, culprits, places)
