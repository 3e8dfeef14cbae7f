"""The fork server's imports, and their dealings with the environment."""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import sys
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from hangproof.model.errors import ImportFailed
from hangproof.model.job import Import
from hangproof.rank.forkserver import environ, modules, protocol, threads
from hangproof.rank.paths import loading
from hangproof.rank.startup import attach
from hangproof.rank.state import state

_FOR_EACH_RANK = (
    "hangproof.rank.record.output",
    "hangproof.rank.record.tasks",
    "hangproof.rank.startup.reexec",
    "hangproof.rank.threads.responder",
)


class Preloader:
    """Imports modules, and keeps track of what the ranks need to know of that."""

    def __init__(self) -> None:
        self.written: dict[str, str] = {}  # the variables that the imports have set
        self.temporary_folders: list[Any] = []
        self._read: set[str] = set()

    def import_frameworks(self, names: Sequence[str]) -> protocol.Ready:
        _show_frozen_referrers()
        with self._importing():
            for module in names:
                importlib.import_module(module)
            if names:
                attach.install_hooks()
                for module in _FOR_EACH_RANK:
                    importlib.import_module(module)
        return self._ready()

    def import_more(self, request: protocol.ImportMore) -> protocol.Ready:
        """Raises `ImportFailed` if they have left this process unfit to fork."""
        os.chdir(request.cwd)
        os.environ.update({**request.env, **self.written})
        for name in os.environ.keys() - {*request.env, *self.written}:
            del os.environ[name]
        sys.path[:] = request.sys_path
        importlib.invalidate_caches()
        could_fork = not _has_started_cuda()
        # pytest, too, undoes what an import does to the warning filters.
        with self._importing(), warnings.catch_warnings():
            if "RANK" in os.environ:  # a watched test has no probes
                state.install_once(loading.install_in_server)
            for wanted in request.imports:
                _import(wanted)
        for wanted in request.imports:
            # As when a conftest.py changes a setting, or patches a function, before it imports the module.
            if differing := wanted.values and wanted.values - modules.checksums(wanted.name):
                raise ImportFailed(f"{wanted.name}.{min(differing)[0]} gets another value", wanted.name)
        ready = self._ready()
        if could_fork and not ready.can_fork:
            raise ImportFailed("an import has started CUDA", *(wanted.name for wanted in request.imports))
        return ready

    @contextlib.contextmanager
    def _importing(self) -> Iterator[None]:
        def written(name: str, value: str | None) -> None:
            if value is not None:
                self.written[name] = value

        os.environ.setdefault(environ.NO_CUDA_DRIVER, "1")
        gc.disable()
        try:
            with environ.watched(self._read.add, written):
                yield
        finally:
            gc.freeze()  # a child's collections then leave these pages shared, and are quick
            gc.enable()
            self.temporary_folders = _disarm_finalizers()

    def _ready(self) -> protocol.Ready:
        names = frozenset(name.partition(".")[0] for name in sys.modules)
        return protocol.Ready(names, frozenset(self._read), not _has_started_cuda(), _lacks())


def _show_frozen_referrers() -> None:
    """`gc.get_referrers` skips frozen objects. Hypothesis, for one, then warns of a generator that nobody holds."""
    original = gc.get_referrers

    @functools.wraps(original)
    def get_referrers(*objects: object) -> list[Any]:
        gc.unfreeze()
        return [referrer for referrer in original(*objects) if referrer is not objects]

    gc.get_referrers = get_referrers


def _import(wanted: Import) -> None:
    name = wanted.name
    if name not in sys.modules:
        before = threads.running()
        try:
            importlib.import_module(name)
        except BaseException as error:  # such as pytest's skip
            raise ImportFailed(f"importing {name} raised {type(error).__name__}: {error}", name) from None
        if threads.started_since(before):
            raise ImportFailed(f"importing {name} starts a thread, which a forked rank would lack", name)
    if wanted.file and (file := _file_of(name)) not in (None, wanted.file):
        raise ImportFailed(f"{name} would come from {file}, and not from {wanted.file}", name)


def _file_of(name: str) -> str | None:
    """A module may have put anything in its own place."""
    with contextlib.suppress(Exception):
        return str(vars(sys.modules[name])["__spec__"].origin)
    return None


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
