"""Let a function set its process group up in its own way, although hangproof already hosts a store for the job.

torchrun's variables tell torch that an agent hosts every store, so nobody would host one on another port. A test that
was written for `mp.spawn` hosts its own, and expects it to be empty. A script is left as it is under torchrun.
"""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from hangproof.rank.patching import when_imported, wrap
from hangproof.rank.record import members

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks


def install() -> None:
    """Call this before the job's code can change the variables."""
    ours = _JobStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), int(os.environ["WORLD_SIZE"]))
    when_imported("torch", functools.partial(_patch, ours))


def _patch(ours: _JobStore, torch: Any) -> None:
    if torch.distributed.is_available():
        wrap(sys.modules["torch.distributed.rendezvous"], "_torchelastic_use_agent_store", lambda _: False)
        wrap(torch.distributed.TCPStore, "__init__", ours.connect)
        wrap(torch.distributed.distributed_c10d, "_new_process_group_helper", ours.form_group)
        for backend_class in members.backend_classes():
            wrap(backend_class, "__init__", ours.build_group)


class _JobStore:
    """The store that hangproof hosts."""

    def __init__(self, host: str, port: int, world_size: int) -> None:
        self._host, self._port, self._world_size = host, port, world_size

    def connect(self, original: Callable[..., None], store: Any, *args: Any, **kwargs: Any) -> None:
        """Make a TCPStore. On our port, one that is meant to be the server is a client like the others."""
        names = ("host_name", "port", "world_size", "is_master")
        given = {**dict(zip(names, args, strict=False)), **kwargs}
        if given.get("port") == self._port:
            changed = {"host_name": self._host, "is_master": False}  # we listen on no other address
            args = (*(changed.get(name, given[name]) for name in names[: len(args)]), *args[len(names) :])
            kwargs = {name: changed.get(name, value) for name, value in kwargs.items()}
        original(store, *args, **kwargs)

    def form_group(self, original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if len(args) < 5 or args[2]:  # the keys of any other group lie below those of the default one
            return original(*args, **kwargs)
        with self._unused_keys(members.Building(args[4], args[1], args[0])) as store:
            return original(*args[:4], store, *args[5:], **kwargs)

    def build_group(self, original: Callable[..., None], backend: Any, *args: Any, **kwargs: Any) -> None:
        if (building := members.by_hand(args, kwargs)) is None:
            return original(backend, *args, **kwargs)
        with self._unused_keys(building) as store:
            kwargs.pop("store", None)
            return original(backend, store, *args[1:], **kwargs)

    @contextlib.contextmanager
    def _unused_keys(self, building: members.Building) -> Iterator[Any]:
        """The store for a new group. In ours, it would read the addresses that an earlier group has left."""
        store, rank, size = building
        if not self._is_behind(store):
            yield store
            return
        counter = f"hangproof/turn/{size}/{rank}"
        turn, prefixed = store.add(counter, 1), sys.modules["torch.distributed"].PrefixStore
        # The first keeps the usual keys, as a program that a rank has started may take that rank's place.
        is_first = (turn, size) == (1, self._world_size)
        try:
            yield store if is_first else prefixed(f"hangproof/group/{size}/{turn}", store)
        except BaseException:
            store.add(counter, -1)  # its peers may never have tried
            raise

    def _is_behind(self, store: Any) -> bool:
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return getattr(store, "port", None) == self._port
