"""A checkpoint's write stops halfway: the disk is full, or the rank dies."""

from __future__ import annotations

import errno
import os
import signal
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from hangproof.rank.faults import traps
from hangproof.rank.patching import when_imported, wrap

_PATHS = (str, bytes, os.PathLike)
_saving = threading.local()  # `due`: the faults for the checkpoint that this thread is in the middle of


def install() -> None:
    wrap(torch, "save", _save)
    when_imported("safetensors.torch", lambda module: wrap(module, "serialize_file", _save))
    when_imported("torch.distributed.checkpoint.filesystem", _hook_distributed)
    when_imported(
        "fsspec.implementations.local", lambda module: wrap(module.LocalFileOpener, "write", _write)
    )
    for package in ("lightning_fabric", "lightning.fabric"):
        when_imported(
            f"{package}.plugins.io.torch_io", lambda module: wrap(module, "_atomic_save", _checkpoint)
        )


def _hook_distributed(module: ModuleType) -> None:
    wrap(module.FileSystemWriter, "write_data", _checkpoint)
    wrap(module, "_write_item", _write_item)


def _write_item(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    result, file = original(*args, **kwargs), next(filter(_is_on_disk, args), None)
    if file and getattr(_saving, "due", None):
        _cut_short(file)
    return result


def _checkpoint(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """One point, however many writes it takes. The first of those fails."""
    __tracebackhide__ = True
    if getattr(_saving, "due", None) is not None:
        return original(*args, **kwargs)
    _saving.due = traps.reach("checkpoint")
    try:
        return original(*args, **kwargs)
    finally:
        _saving.due = None


def _save(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    target: Any = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))

    def write() -> Any:
        __tracebackhide__ = True
        result = original(*args, **kwargs)
        if _saving.due:
            _cut_short(target)
        return result

    return (
        _checkpoint(write) if isinstance(target, _PATHS) or _is_on_disk(target) else original(*args, **kwargs)
    )


def _cut_short(target: Any) -> None:
    __tracebackhide__ = True
    if isinstance(target, _PATHS):
        os.truncate(target, os.stat(target).st_size // 2)
    else:
        target.flush()
        os.ftruncate(target.fileno(), os.fstat(target.fileno()).st_size // 2)
    _fail(target)


def _write(original: Callable[..., Any], file: Any, data: Any) -> Any:
    __tracebackhide__ = True
    if not getattr(_saving, "due", None):
        return original(file, data)
    original(file, data[: len(data) // 2])
    file.flush()
    _fail(file.path)


def _is_on_disk(file: Any) -> bool:
    try:
        return bool(file.fileno() >= 0)
    except (AttributeError, OSError, ValueError):
        return False


def _fail(target: object) -> None:
    __tracebackhide__ = True
    trap = _saving.due.pop(0)
    traps.spring(trap)
    if trap.fault.kind == "torn-write":
        signal.raise_signal(signal.SIGKILL)
    name = os.fspath(target) if isinstance(target, os.PathLike) else getattr(target, "name", target)
    raise traps.watching(OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), name))
