"""The fork server's imports, and their dealings with the environment."""

from __future__ import annotations

import gc
import importlib
import os
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hangproof.rank.startup import attach

# Otherwise `torch.cuda.is_available()` starts the driver, which a forked child then cannot use.
_NO_CUDA_DRIVER = "PYTORCH_NVML_BASED_CUDA_CHECK"
_FOR_EACH_RANK = ("hangproof.rank.startup.reexec", "hangproof.rank.threads.responder")


class Preloaded(NamedTuple):
    read: frozenset[str]
    written: dict[str, str]
    temporary_folders: list[Any]
    can_fork: bool
    lacks: tuple[str, ...]


def preload(modules: Sequence[str]) -> Preloaded:
    read: set[str] = set()
    written: dict[str, str] = {}
    being_copied: list[str] = []  # a copy of the whole environment says nothing about any one variable
    plain = type(os.environ)

    class Watched(plain):  # type: ignore[misc,valid-type]
        def __iter__(self) -> Iterator[str]:
            names = list(super().__iter__())
            being_copied[:] = reversed(names)
            return iter(names)

        def __getitem__(self, name: str) -> str:
            if being_copied[-1:] == [name]:
                being_copied.pop()
            else:
                being_copied.clear()
                read.add(name)
            return str(super().__getitem__(name))

        def __setitem__(self, name: str, value: str) -> None:
            super().__setitem__(name, value)
            written[name] = value

    os.environ.setdefault(_NO_CUDA_DRIVER, "1")
    os.environ.__class__ = Watched
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
        if modules:
            attach.install_hooks()
            for module in _FOR_EACH_RANK:
                importlib.import_module(module)
    finally:
        os.environ.__class__ = plain
        gc.freeze()  # a child's collections then leave these pages shared, and are quick
        gc.enable()
    return Preloaded(frozenset(read), written, _disarm_finalizers(), not _has_started_cuda(), _lacks())


def _lacks() -> tuple[str, ...]:
    """The file of the compiled recorder, if the imports would have loaded it had it been built."""
    if "torch" not in sys.modules:
        return ()
    from hangproof.rank.record import native

    return tuple(recipe.path for recipe in native.wanted if not recipe.problem)


def _has_started_cuda() -> bool:
    """Where NVML fails, torch asks the driver after all. It tells only a forked child that it has."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda._is_compiled():
        return False
    if (pid := os.fork()) == 0:
        try:
            os._exit(int(torch.cuda._is_in_bad_fork()))
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] != 0


def _disarm_finalizers() -> list[Any]:
    """A rank must not remove the server's temporary folders, nor spend 60 ms unregistering its operators."""
    finalizers = list(vars(weakref.finalize)["_registry"])
    for finalizer in finalizers:
        finalizer.atexit = False
    owners = (finalizer.peek() for finalizer in finalizers)
    return [owner[0] for owner in owners if owner and type(owner[0]).__name__ == "TemporaryDirectory"]
