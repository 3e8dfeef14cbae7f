"""Make a batch out of copies of one of its samples, as if the sampler had drawn only that kind."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

_MOST_COMPARED = 256  # samples of a batch, and items of a list in a sample
_LONGEST_LABEL = 40


def choose(samples: Sequence[Any], nth: int) -> int:
    """The index of a sample. The first choice is the first sample, and each further one the least like those before.

    So the second has another class, or lacks the image that the first has, if any sample does.
    """
    traits = [set(_traits(sample, ())) for sample in samples[:_MOST_COMPARED]]
    chosen, seen = [0], set(traits[0])
    while len(chosen) < min(nth, len(traits)):
        others = (index for index in range(len(traits)) if index not in chosen)
        chosen.append(max(others, key=lambda index: len(traits[index] - seen)))
        seen |= traits[chosen[-1]]
    return chosen[-1]


def repeat_row(batch: Any, nth: int) -> Any:
    """The same for a batch that is already collated. None if it has no two rows."""
    size = next(_lengths(batch), 0)
    if size < 2:
        return None
    rows = [_take(batch, size, [row]) for row in range(min(size, _MOST_COMPARED))]
    return _take(batch, size, [choose(rows, nth)] * size)


def _traits(value: Any, path: tuple[object, ...]) -> Iterator[object]:
    """What makes a sample one of a kind: its labels and flags, and which of its parts are missing or empty."""
    if _is_an_array(value):
        count = value.numel() if isinstance(value, torch.Tensor) else value.size
        if count == 1:
            yield from _traits(value.item(), path)
        else:
            yield path, "filled" if count and (value != 0).any() else "empty"
    elif isinstance(value, Mapping):
        yield path, frozenset(value)
        for key, item in value.items():
            yield from _traits(item, (*path, key))
    elif isinstance(value, (list, tuple)):
        yield path, "filled" if value else "empty"
        for index, item in enumerate(value[:_MOST_COMPARED]):
            yield from _traits(item, (*path, index if isinstance(value, tuple) else "item"))
    elif isinstance(value, int) or (isinstance(value, str) and len(value) <= _LONGEST_LABEL):
        yield path, value
    elif isinstance(value, float):
        yield path, value if value.is_integer() else float
    else:
        yield path, type(value)


def _lengths(value: Any) -> Iterator[int]:
    """Those of its arrays."""
    if _is_an_array(value):
        yield from value.shape[:1]
    elif isinstance(value, (Mapping, list, tuple)):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _lengths(item)


def _take(value: Any, size: int, rows: list[int]) -> Any:
    """Those rows of each part that has one for each sample."""
    if _is_an_array(value):
        return value[rows] if tuple(value.shape[:1]) == (size,) else value
    if isinstance(value, MutableMapping):
        changed = copy.copy(value)
        changed.update({key: _take(item, size, rows) for key, item in value.items()})
        return changed
    if not isinstance(value, (list, tuple)):
        return value
    # `[inputs, labels]` has two items too, where the batch has two samples.
    if len(value) == size and any(length != size for length in list(_lengths(value)) or [0]):
        items = [copy.copy(value[row]) for row in rows]
    else:
        items = [_take(item, size, rows) for item in value]
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _is_an_array(value: Any) -> bool:
    """A dense tensor, or numpy's array or number."""
    if isinstance(value, torch.Tensor):
        return value.layout == torch.strided and not value.is_nested
    return type(value).__module__ == "numpy" and hasattr(value, "shape")
