"""Stop a checkpoint's write halfway. Frameworks wrap their saving functions in these, with `patching.wrap`."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from hangproof.faults.parts import OnCheckpoint
from hangproof.rank.faults import points

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks
_PATHS = (str, bytes, os.PathLike)
_saving = threading.local()  # `due`: the faults for the checkpoint that this thread is in the middle of


def one_checkpoint(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a function that saves a checkpoint. It is one point, however many writes it takes; the first fails."""
    if getattr(_saving, "due", None) is not None:
        return original(*args, **kwargs)
    _saving.due = points.reach("checkpoint")
    try:
        return original(*args, **kwargs)
    finally:
        _saving.due = None


def saves_to_file(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a function like `torch.save(data, file)`. Saving to memory is no point."""
    target: Any = args[1] if len(args) > 1 else kwargs.get("f", kwargs.get("filename"))

    def write() -> Any:
        result = original(*args, **kwargs)
        if _saving.due:
            _cut_short(target)
        return result

    if isinstance(target, _PATHS) or _is_on_disk(target):
        return one_checkpoint(write)
    return original(*args, **kwargs)


def writes_a_part(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For a function that writes to an open file, inside `one_checkpoint`."""
    result, file = original(*args, **kwargs), next(filter(_is_on_disk, args), None)
    if file and is_due():
        _cut_short(file)
    return result


def is_due() -> bool:
    """Whether the checkpoint that this thread is writing has to fail."""
    return bool(getattr(_saving, "due", None))


def fail(target: Any) -> None:
    """Trigger the fault that is due, once half of this file has been written."""
    armed = _saving.due.pop(0)
    name = _name_of(target)
    points.trigger(armed, name)
    raise points.tracked(points.effect_of(armed, OnCheckpoint).fail(name))


def _cut_short(target: Any) -> None:
    if isinstance(target, _PATHS):
        os.truncate(target, os.stat(target).st_size // 2)
    else:
        target.flush()
        os.ftruncate(target.fileno(), os.fstat(target.fileno()).st_size // 2)
    fail(target)


def _name_of(target: Any) -> str:
    name = target if isinstance(target, _PATHS) else getattr(target, "name", None)
    # A file that was opened from a descriptor has only its number for a name.
    return os.fsdecode(name) if isinstance(name, _PATHS) else os.readlink(f"/proc/self/fd/{target.fileno()}")


def _is_on_disk(file: Any) -> bool:
    try:
        return bool(file.fileno() >= 0)
    except (AttributeError, OSError, ValueError):
        return False
