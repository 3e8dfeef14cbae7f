"""Make a forked rank start and end as a new interpreter would.

A rank copies each page of the server's that it touches, if only to count a reference. So this avoids walking
through what was inherited.
"""

from __future__ import annotations

import _io
import atexit
import contextlib
import ctypes
import functools
import gc
import importlib
import io
import itertools
import operator
import os
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import NoReturn

from hangproof.model.frames import frame_at
from hangproof.rank.startup import main

_LAST_INHERITED = f"{__name__}.last_inherited"  # a mark in `sys.modules`, which keeps its order
_in_server: set[str] = set()  # the names of its modules


def prepare() -> None:
    """In the server, after its last import: make its ranks look at each folder anew."""
    sys.path_importer_cache.pop("", None)
    importlib.invalidate_caches()
    _in_server.clear()
    _in_server.update(sys.modules)


def loaded_by_now() -> Callable[[str], bool]:
    """What tells later on whether a module was loaded at this point."""
    own = set(_newest_first())
    return lambda name: name in own or name in _in_server


def _newest_first() -> list[str]:
    """The modules that were not inherited from a server."""
    is_new = functools.partial(operator.ne, _LAST_INHERITED)  # no Python code, so no thread imports meanwhile
    return list(itertools.takewhile(is_new, reversed(sys.modules)))


def run(assignment: main.Assignment) -> NoReturn:
    sys.modules[_LAST_INHERITED] = sys.modules[__name__]
    _start_afresh()
    status = 1
    try:
        status = main.run(assignment)
        _finalize()
        if status == 0:
            _finish_gpu_work()
    finally:
        if status < 0:
            signal.signal(-status, signal.SIG_DFL)
            signal.raise_signal(-status)
        os._exit(status)


def _start_afresh() -> None:
    """Undo what the server's imports fixed. `random` reseeds itself; the rest is in the environment."""
    modules = sys.modules
    if "torch" in modules:
        modules["torch"].default_generator.seed()
    if "numpy.random" in modules:
        modules["numpy.random"].seed()
    if "multiprocessing.process" in modules:
        vars(modules["multiprocessing.process"])["ORIGINAL_DIR"] = os.getcwd()
    if "tempfile" in modules:
        vars(modules["tempfile"])["tempdir"] = None
    if "logging" in modules:
        started = vars(modules["logging"])
        started["_startTime"] = time.time_ns() if isinstance(started["_startTime"], int) else time.time()
    # The streams were opened on other descriptors, and remember whether those could seek.
    for name, mode in (("stdin", "rb"), ("stdout", "wb"), ("stderr", "wb")):
        old = getattr(sys, name)
        raw = open(old.fileno(), mode, buffering=-1 if mode == "rb" else 0, closefd=False)  # noqa: SIM115
        old_settings = {"encoding": old.encoding, "errors": old.errors}
        if raw.seekable() != old.seekable():
            stream = io.TextIOWrapper(raw, write_through=mode == "wb", **old_settings)
            setattr(sys, name, stream)
            setattr(sys, f"__{name}__", stream)


def _finalize() -> None:
    """Do what the interpreter does at exit, but for tearing down torch, which costs half a second."""
    with contextlib.suppress(KeyboardInterrupt):
        threading._shutdown()  # type: ignore[attr-defined]
    atexit._run_exitfuncs()
    _flush_files()
    _release_globals()
    _release_process_groups()
    _flush_files()
    ctypes.CDLL(None).fflush(None)


def _release_globals() -> None:
    """Run the destructors of the job's objects: they close archives and delete temporary files."""
    names = dict.fromkeys(["__main__", "__mp_main__", *reversed(_newest_first())])
    own = [name for name in names if _is_own(sys.modules.get(name))]
    modules = [weakref.ref(sys.modules.pop(name)) for name in own]
    gc.collect()  # quick: the server froze everything that it made
    threads = [thread for thread in threading.enumerate() if not thread.name.startswith("hangproof-")]
    if len(threads) == 1:  # a daemon thread would trip over an emptied module
        for module in filter(None, [reference() for reference in reversed(modules)]):
            for name, value in reversed(list(vars(module).items())):
                if not name.startswith("__") and not callable(value) and not isinstance(value, ModuleType):
                    del value
                    vars(module)[name] = None


def _is_own(module: object) -> bool:
    file = vars(module).get("__file__") if type(module) is ModuleType else None
    return isinstance(file, str) and not frame_at(file, 0, "").library


def _release_process_groups() -> None:
    """Free gloo's groups. That finishes the calls that nobody waited for, which peers may need."""
    dist = sys.modules.get("torch.distributed")
    with contextlib.suppress(Exception):
        if dist and dist.is_initialized() and dist.get_backend() == "gloo":
            dist.destroy_process_group()


def _finish_gpu_work() -> None:
    """Wait for the collectives that are queued, which peers need. A new interpreter's slow exit does that."""
    torch = sys.modules.get("torch")
    with contextlib.suppress(Exception):
        if torch and torch.cuda.is_initialized() and torch.distributed.is_initialized():
            for index in range(torch.cuda.device_count()):
                if torch._C._cuda_hasPrimaryContext(index):
                    torch.cuda.synchronize(index)


def _flush_files() -> None:
    objects = gc.get_objects()
    keys = list(map(id, kinds := list(map(type, objects))))  # ids, as a class may be unhashable
    base = _io._IOBase  # a check against the abstract `io.IOBase` is slow
    of_files = {key for key, kind in dict(zip(keys, kinds, strict=True)).items() if issubclass(kind, base)}
    files = itertools.compress(objects, map(of_files.__contains__, keys))
    # Text layers first: they write into the buffered ones.
    for file in sorted(
        [*files, sys.stdout, sys.stderr], key=lambda file: not isinstance(file, io.TextIOBase)
    ):
        with contextlib.suppress(Exception):
            file.flush()
