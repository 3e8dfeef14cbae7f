"""Under `--compare-ranks`: know the line that built the DataLoader from which the latest batch came."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader
from torch.utils.data.dataloader import _BaseDataLoaderIter

from hangproof.model.frames import Stack
from hangproof.rank.patching import wrap
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.record.sites import stack_at

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks


class _Source:
    """A loader may be built before the rank has a ledger, so it has a stack and not yet a site."""

    latest: _Source | None = None

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.passes = 0


# By `id`, as a loader's class may define equality. Nothing is put on the objects, which jobs pickle and copy.
_sources: dict[int, _Source] = {}


def install() -> None:
    wrap(DataLoader, "__init__", _built)
    wrap(DataLoader, "__iter__", _pass_starts)
    wrap(_BaseDataLoaderIter, "__next__", _next_batch)


def latest(recorder: Recorder) -> tuple[int, int] | None:
    """The site of the latest batch's loader, and how many passes over it have begun."""
    source = _Source.latest
    return (recorder.sites.of_stack(source.stack), source.passes) if source else None


def _remember(thing: object, source: _Source) -> _Source:
    if id(thing) not in _sources:
        weakref.finalize(thing, _sources.pop, id(thing), None)
    _sources[id(thing)] = source
    return source


def _built(original: Callable[..., Any], loader: Any, *args: Any, **kwargs: Any) -> Any:
    _remember(loader, _Source(stack_at(sys._getframe())))
    return original(loader, *args, **kwargs)


def _pass_starts(original: Callable[..., Any], loader: Any) -> Any:
    iterator = original(loader)
    if isinstance(iterator, _BaseDataLoaderIter):
        source = _sources.get(id(loader)) or _remember(loader, _Source(stack_at(sys._getframe())))
        _remember(iterator, source).passes += 1
    return iterator


def _next_batch(original: Callable[..., Any], iterator: Any) -> Any:
    batch = original(iterator)
    if not torch.compiler.is_compiling():
        _Source.latest = _sources.get(id(iterator))
    return batch
