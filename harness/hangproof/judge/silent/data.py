"""Data-parallel ranks that train on the same data."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable

from hangproof.judge.places import places_of
from hangproof.judge.silent.models import SharedModel, alike
from hangproof.model.causes import RepeatedData
from hangproof.model.findings import Finding
from hangproof.model.frames import innermost_user_frame
from hangproof.model.replicas import Batch, Ranks
from hangproof.model.verdict import Outcome

# Less than this could be chance, or a test that feeds every rank a constant.
_FEWEST_BATCHES, _FEWEST_SAMPLES = 3, 32


def repeated(model: SharedModel) -> Finding | None:
    evidence = _same_batches(model) or _same_samples(model)
    if evidence is None:
        return None
    rank = evidence.ranks[0]
    [(stack, _)] = Counter(batch.stack for batch in model.copies[rank].batches.values()).most_common(1)
    places = places_of([(rank, innermost_user_frame(stack))])
    return Finding(Outcome.DESYNC, evidence, evidence.is_same_order, evidence.ranks, places)


def _same_batches(model: SharedModel) -> RepeatedData | None:
    """Ranks that got the same batch at the same time, nine times out of ten."""
    same: dict[Ranks, list[Batch]] = defaultdict(list)
    for nth in sorted({nth for copy in model.copies.values() for nth in copy.batches}):
        batches = {rank: copy.batches[nth] for rank, copy in model.copies.items() if nth in copy.batches}
        for ranks in alike({rank: batch.sums for rank, batch in batches.items()}):
            if ranks[1:]:
                same[ranks].append(batches[ranks[0]])
    for ranks, shared in sorted(same.items(), key=lambda item: -len(item[1])):
        compared = min(len(model.copies[rank].batches) for rank in ranks)
        if len(shared) >= max(_FEWEST_BATCHES, 0.9 * compared) and len({each.sums for each in shared}) > 1:
            return RepeatedData(ranks, shared[0].step, len(shared), compared, is_same_order=True)
    return None


def _same_samples(model: SharedModel) -> RepeatedData | None:
    """Ranks whose first epochs mostly have the same samples, as when each shuffles the whole data set."""
    epochs = {rank: _first_epoch(copy.batches.values()) for rank, copy in model.copies.items()}
    lowest, own = next(iter(epochs.items()))
    shared = {rank: own.keys() & theirs.keys() for rank, theirs in epochs.items() if rank != lowest}
    peers = [
        rank
        for rank, samples in shared.items()
        if len(samples) >= _FEWEST_SAMPLES and 2 * len(samples) > max(len(own), len(epochs[rank]))
    ]
    if not peers:
        return None
    step = min(max(own[sample], epochs[peers[0]][sample]) for sample in shared[peers[0]])
    # Two shuffles meet after about the square root of their length. Ranks that swap shards in turn meet much later.
    if sum(seen_at < step for seen_at in own.values()) > 3 * math.sqrt(len(own)):
        return None
    return RepeatedData((lowest, *peers), step, len(shared[peers[0]]), len(own), is_same_order=False)


def _first_epoch(batches: Iterable[Batch]) -> dict[str, int]:
    """Each sample with its step, until the loader starts again or the rank sees a sample a second time.

    Within that stretch, properly sharded ranks have next to none in common.
    """
    seen: dict[str, int] = {}
    source = None
    for batch in batches:
        source, samples = source or (batch.stack, batch.epoch), batch.samples
        if (batch.stack, batch.epoch) != source or not seen.keys().isdisjoint(samples):
            break
        seen |= dict.fromkeys(samples, batch.step)
    return seen
