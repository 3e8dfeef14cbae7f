"""The call cache: C++ that records a repeated call without running Python.

It has to be built for each torch on the user's machine, so a job may have to do without. `CallCache` is what Python
calls in it. The `FIELDS` in objects.h are all that it uses of Python's objects.
"""

from __future__ import annotations

import _thread
import contextlib
import importlib.util
import os
from collections.abc import Callable
from typing import Any, Protocol

from hangproof.ledger import records
from hangproof.rank.record import other_threads
from hangproof.rank.record.calls import GroupState, Pending
from hangproof.rank.record.native import stored
from hangproof.rank.record.native.recipe import MODULE, Recipe
from hangproof.rank.record.native.recipe import path_for as path_for
from hangproof.rank.variables import OVERLAY

SWITCH = "HANGPROOF_COMPILED"  # 0 leaves it unused, and unbuilt
PYTHON_KEY = "TESTING_ONLY_GenericMode"  # where the Python kernels go, once it has taken their place

wanted: list[Recipe] = []  # this process's, if it has to do without


class CallCache(Protocol):
    def connect(
        self,
        state: object,
        c10d_globals: object,
        count_python_threads: Callable[[], int],
        has_rpc_agent: Callable[[], bool],
        queue_callback: object,
        /,
    ) -> tuple[int, ...]:
        """Give it the process's state. It returns the constants of the record format that it was built with."""

    def fields(self) -> list[tuple[str, str]]:
        """Each attribute that it uses, after the name of its class."""

    def add_kernel(self, name: str, overload: str, data_at: int, group_at: int, reduce_op_at: int, /) -> None:
        """Put its kernel in front of an operator's Python one. `reduce_op_at` is -1 if there is none."""

    def wrap_method(
        self, name: str, original: object, in_python: object, if_dropped: object, /
    ) -> Callable[..., Any]:
        """Its version of one of the wrappers in waits.py, which it falls back on.

        `if_dropped`, unless it is None, makes the callback for a Work that is freed, from its id and its call.
        """

    def wrap_probe(self, in_python: object, turns_between_reviews: int, /) -> Callable[..., bool]:
        """Its version of `Probe.__lt__`, for a `for` loop's further passes and for other threads."""

    def forget(self) -> None:
        """Drop every cached call."""

    def remember(
        self,
        group: object,
        group_state: GroupState,
        pending: Pending,
        operation: int,
        site: int,
        tag: int | None,
        is_sized: bool,
        is_queued: bool,
        is_sync: bool,
        is_ddps: bool,
        /,
    ) -> None:
        """Cache the call that it has just passed on to the Python kernel, on this thread."""


def load(state: object) -> CallCache | None:
    """The cache, if it has been built and loads. The Python recorder does the same job without it."""
    import torch

    if os.environ.get(SWITCH) == "0":
        return None
    is_in_a_hunt = bool(os.environ.get(OVERLAY))  # whose writes are thrown away
    with contextlib.suppress(Exception):  # whatever is wrong with the cache, the job is recorded
        path, problem = path_for(torch), ""
        if stored.is_whole(path):
            if not is_in_a_hunt:
                stored.mark_as_used(path)
            try:
                return connect(path, state)
            except ImportError as error:
                problem = f"it does not load ({error}); run `hangproof doctor --compile`"
        if not is_in_a_hunt:
            recipe = Recipe.of(torch)
            wanted[:] = [recipe._replace(problem=recipe.problem or problem)]
            wanted[0].offer()
    return None


def connect(path: str, state: object) -> CallCache:
    """Load the module in this file, or raise ImportError."""
    import torch

    spec = importlib.util.spec_from_file_location(MODULE, path)
    assert spec
    cache: CallCache = importlib.util.module_from_spec(spec)
    kinds = (records.CALLED, records.ACCEPTED, records.WAITING, records.RETURNED, records.HELD)
    queue_callback = torch.autograd.Variable._execution_engine.queue_callback
    c10d_globals = vars(torch.distributed.distributed_c10d)
    built_with = cache.connect(state, c10d_globals, _thread._count, other_threads.rpc_check(), queue_callback)
    if built_with != (*kinds, records.CAPACITY, records.RECORD.size):
        raise ImportError("it was built for another format of records")
    return cache
