"""The files that a job reads or looks for, as points.

A fault has to fire at the same place in a cold start as in a fork server. So what Python and the libraries read for
themselves, which depends on what has been imported and cached, is no point.
"""

from __future__ import annotations

import contextlib
import io
import os
import re
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from hangproof.faults.parts import FailsRead
from hangproof.model.frames import frame_at
from hangproof.rank.faults import points
from hangproof.rank.faults.armed import ArmedFault
from hangproof.rank.patching import hide_modules_from_dynamo, wrap_builtin
from hangproof.rank.rebinding import wrap_everywhere

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks
_POINTS = ("read", "lookup")
_LOOKUPS = ("stat", "access", "listdir", "scandir")  # `os.path`, pathlib and glob call these
_KEEP_THEIR_OWN = ("__main__", "builtins", "bz2", "tarfile")  # references to those functions
_NO_DATA = ("/proc/", "/sys/", "/etc/", "/usr/share/")
_IMPORTS_OR_COMPILES = re.compile(r"\bimportlib\b|/torch/_")  # files that do so
_DAMAGED_BYTES = 4096
_LARGEST_DAMAGED = 256 << 20  # the copy is in memory
_DAMAGE = bytes(byte if byte == ord("\n") else ord("?") for byte in range(256))
_inside = (
    threading.local()
)  # `pending`: the faults for this thread's next read. `busy`: in one of our wrappers


def are_needed() -> bool:
    """Whether a hunt is learning the job's points, or a fault needs these. They slow each look at a file."""
    own = points.armed_faults()
    faults = [armed.fault for armed in own.faults] if own else []
    return not faults or any(point in _POINTS for fault in faults for point in (fault.point, *fault.acts_on))


def install() -> None:
    hide_modules_from_dynamo(sys.modules[__name__])
    wrap_everywhere(io, {"open": _open}, among=_KEEP_THEIR_OWN)
    wrap_everywhere(os, dict.fromkeys(_LOOKUPS, _look_up), among=_KEEP_THEIR_OWN)


@contextlib.contextmanager
def at_next_read(armed: ArmedFault) -> Iterator[None]:
    """Let a fault act on the first file that this thread opens in the block."""
    _inside.pending = [armed]
    try:
        yield
    finally:
        _inside.pending = None


def fail(armed: ArmedFault, file: str = "") -> None:
    effect = points.effect_of(armed, FailsRead)
    points.raise_error(armed, lambda options: effect.make_error(options, file), file)


def _open(original: Callable[..., Any], file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
    only_reads = isinstance(mode, str) and "r" in mode and "+" not in mode
    for armed in _reach(file, opens=True) if only_reads else ():
        name = os.fsdecode(file)
        if isinstance(armed.effect, FailsRead):
            fail(armed, name)
        elif (copy := _damaged_copy(name)) is not None:
            points.trigger(armed, name)
            return original(copy, mode, *args, **kwargs)
    return original(file, mode, *args, **kwargs)


def _look_up(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _reach(args[0] if args else kwargs.get("path", "."), opens=False)
    return original(*args, **kwargs)


def _reach(file: Any, opens: bool) -> list[ArmedFault]:
    """Pass the point that this use of a file is, if it is one. Return the faults that act on its contents."""
    own = points.armed_faults()
    if own is None or getattr(_inside, "busy", False) or not isinstance(file, (str, bytes, os.PathLike)):
        return []
    with _no_points():
        caller, path = _caller(sys._getframe()), os.fsdecode(file)
        if caller is None or (caller and not opens) or not _is_data(path):
            return []
        is_read = opens and os.path.isfile(path)
    pending: list[ArmedFault] | None = getattr(_inside, "pending", None)
    if pending is not None:
        return [pending.pop()] if pending and is_read else []
    if is_read:
        return points.reach("read")
    if not caller and own.polled != path:  # how often a loop polls for a file is a matter of chance
        points.reach("lookup")
        own.polled = path
    return []


@contextlib.contextmanager
def _no_points() -> Iterator[None]:
    _inside.busy = True
    try:
        yield
    finally:
        _inside.busy = False


def _caller(frame: FrameType | None) -> str | None:
    """The library that uses the file for the job, "" for the job's own code, or None if it is not for the job."""
    caller = ""
    while frame and frame.f_globals.get("__name__") in (__name__, wrap_builtin.__module__):
        frame = frame.f_back  # our wrappers
    while frame:
        file, library = frame.f_code.co_filename, frame_at(frame.f_code.co_filename, 0, "").library
        if not library:
            return caller
        is_ours = library == "hangproof" and not caller
        if is_ours or _IMPORTS_OR_COMPILES.search(file):
            return None
        caller = caller or ("" if library == "python" else library)
        frame = frame.f_back
    return None


def _is_data(path: str) -> bool:
    with contextlib.suppress(OSError, ValueError):  # the job's own call then raises it
        path = os.path.abspath(path)
        return not (path.startswith(_NO_DATA) or path.endswith(".py") or frame_at(path, 0, "").library)
    return False


def _damaged_copy(name: str) -> int | None:
    """A descriptor of a copy whose start is overwritten. Its size and its number of lines stay."""
    with _no_points(), open(name, "rb") as source:
        if not 0 < os.path.getsize(name) <= _LARGEST_DAMAGED:
            return None
        with open(copy := os.memfd_create("damaged"), "wb", closefd=False) as target:
            target.write(source.read(_DAMAGED_BYTES).translate(_DAMAGE))
            shutil.copyfileobj(source, target)
    os.lseek(copy, 0, os.SEEK_SET)
    return copy
