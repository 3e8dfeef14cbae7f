"""The call cache: C++ that records a repeated call without running Python.

It is optional, as it has to be built for each torch on the user's machine. `CallCache` is what Python calls in
it. The `FIELDS` at the top of call_cache.cpp are all that it uses of Python's objects.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import zlib
from collections.abc import Callable
from typing import Any, Protocol

from hangproof.ledger import records
from hangproof.model.cache import cache_folder
from hangproof.rank.record import other_threads
from hangproof.rank.record.calls import GroupState, Pending
from hangproof.rank.record.recorder import Recorder

SWITCH = "HANGPROOF_COMPILED"  # 0 leaves it unused
SOURCE = os.path.join(os.path.dirname(__file__), "call_cache.cpp")
PYTHON_KEY = "TESTING_ONLY_GenericMode"  # where the Python kernels go, once it has taken their place
_MODULE = "call_cache"


class CallCache(Protocol):
    def connect(self, state: object, c10d_globals: object, count_threads: object, /) -> tuple[int, ...]:
        """Give it the process's state. It returns the constants of the record format that it was built with."""

    def fields(self) -> list[tuple[str, str]]:
        """Each attribute that it uses, after the name of its class."""

    def add_kernel(self, name: str, overload: str, data_at: int, group_at: int, reduce_op_at: int, /) -> None:
        """Put its kernel in front of an operator's Python one. `reduce_op_at` is -1 if there is none."""

    def wrap_method(self, name: str, original: object, in_python: object, /) -> Callable[..., Any]:
        """Its version of one of the wrappers in waits.py, which it falls back on."""

    def forget(self) -> None:
        """Drop every cached call."""

    def remember(
        self,
        group: object,
        group_state: GroupState,
        pending: Pending,
        after_accepted: Callable[[Recorder, Pending], None] | None,
        operation: int,
        site: int,
        is_sized: bool,
        is_queued: bool,
        is_sync: bool,
        /,
    ) -> None:
        """Cache the call that it has just passed on to the Python kernel, on this thread."""


def path_for(torch: Any) -> str:
    """Where the built module is. That differs for each source, Python and build of torch."""
    library = os.stat(os.path.join(os.path.dirname(torch.__file__), "version.py"))
    build = f"{os.path.realpath(torch.__file__)} {torch.version.git_version} {library.st_mtime_ns}"
    with open(SOURCE, "rb") as source:
        name = f"{torch.__version__}-{zlib.crc32(source.read()):08x}-{zlib.crc32(os.fsencode(build)):08x}"
    return os.path.join(
        cache_folder(), "recorders", name, _MODULE + importlib.machinery.EXTENSION_SUFFIXES[0]
    )


def load(state: object) -> CallCache | None:
    """The cache, if it has been built and loads. The Python recorder does the same job without it."""
    import torch

    try:
        if os.environ.get(SWITCH) == "0" or not os.path.exists(path := path_for(torch)):
            return None
        spec = importlib.util.spec_from_file_location(_MODULE, path)
        assert spec
        cache: CallCache = importlib.util.module_from_spec(spec)
    except (OSError, ImportError):
        return None
    kinds = (records.CALLED, records.ACCEPTED, records.WAITING, records.RETURNED, records.HELD)
    built_with = cache.connect(state, vars(torch.distributed.distributed_c10d), other_threads.count)
    return cache if built_with == (*kinds, records.CAPACITY, records.RECORD.size) else None
