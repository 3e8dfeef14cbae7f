"""A DataLoader's batches, as points.

Workers fetch a batch long before it is known which point it will be. So a fault that needs its samples has the rank
fetch them once more, through the job's own dataset and `collate_fn`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset
from torch.utils.data._utils.fetch import _MapDatasetFetcher
from torch.utils.data.dataloader import _BaseDataLoaderIter

from hangproof.faults.parts import EndsData, FailsRead, RepeatsSample
from hangproof.rank.faults import files, points, samples
from hangproof.rank.faults.armed import ArmedFault
from hangproof.rank.patching import wrap

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks
_ENDED, _INDICES = "_hangproof_ended", "_hangproof_indices"


def install() -> None:
    wrap(_BaseDataLoaderIter, "__next__", _next_batch)
    wrap(_BaseDataLoaderIter, "_next_index", _next_index)
    wrap(_BaseDataLoaderIter, "_reset", _reset)


def _next_index(original: Callable[..., Any], batches: Any) -> Any:
    indices = original(batches)
    vars(batches).setdefault(_INDICES, deque(maxlen=1000)).append(indices)
    return indices


def _reset(original: Callable[..., Any], batches: Any, *args: Any, **kwargs: Any) -> Any:
    """With persistent workers, one iterator serves every pass."""
    vars(batches).pop(_ENDED, None)
    vars(batches).pop(_INDICES, None)
    return original(batches, *args, **kwargs)


def _next_batch(original: Callable[..., Any], batches: Any) -> Any:
    """Count a batch once it exists, so that the end of the data is no point."""
    if vars(batches).get(_ENDED):
        raise StopIteration
    try:
        batch = original(batches)
    finally:
        waiting = vars(batches).get(_INDICES)
        indices = waiting.popleft() if waiting else None
    if isinstance(batches._dataset, IterableDataset):
        indices = None  # it cannot be asked twice
    for armed in points.reach("batch"):
        if isinstance(armed.effect, EndsData):
            points.trigger(armed)
            vars(batches)[_ENDED] = True
            raise StopIteration
        if isinstance(armed.effect, RepeatsSample):
            batch = _of_one_sample(armed, batches, indices, batch)
        else:
            batch = _badly_read(armed, batches, indices, batch)
    return batch


def _of_one_sample(armed: ArmedFault, batches: Any, indices: Any, batch: Any) -> Any:
    nth = armed.fault.options.sample
    if indices is None or not batches._auto_collation:
        if (changed := samples.repeat_row(batch, nth)) is None:
            return batch
        points.trigger(armed)
        return changed
    if len(indices) < 2:
        return batch
    dataset = id(batches._dataset)
    if dataset not in armed.repeated:  # later batches have the same, so that a whole pass can lack a class
        fetched = _fetch(batches, indices, lambda fetched: fetched)
        armed.repeated[dataset] = indices[samples.choose(fetched, nth) if isinstance(fetched, list) else 0]
    points.trigger(armed)
    return _fetch(batches, [armed.repeated[dataset]] * len(indices), batches._collate_fn)


def _badly_read(armed: ArmedFault, batches: Any, indices: Any, batch: Any) -> Any:
    before = armed.times_triggered
    if indices is not None:
        with files.at_next_read(armed):
            batch = _fetch(batches, indices, batches._collate_fn)
    if armed.times_triggered == before and isinstance(armed.effect, FailsRead):
        files.fail(armed)  # as from a native reader, which opens no file through Python
    return batch


def _fetch(batches: Any, indices: Any, collate: Callable[[Any], Any]) -> Any:
    fetcher: Any = _MapDatasetFetcher
    return fetcher(batches._dataset, batches._auto_collation, collate, False).fetch(indices)
