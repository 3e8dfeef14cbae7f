"""Switch recording on in this process: the hooks once, a ledger per rank."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangproof.ledger import records, stacks, writer
from hangproof.ledger.writer import Writer
from hangproof.model import frames
from hangproof.rank import recorder as recording
from hangproof.rank import sites
from hangproof.rank.patching import hide_modules_from_dynamo, when_imported, wrap

_OLDEST_TORCH = (2, 4)
_hooked = False
_unhookable = ""
_dumps: int | None = None
_wakeup_fds: set[int] = set()


def install_hooks() -> None:
    """Hook torch when it is imported. The hooks do nothing until a ledger is opened."""
    global _hooked
    if not _hooked:
        _hooked = True
        os.register_at_fork(after_in_child=_forget_parent)
        wrap(signal, "signal", _keep_dump_handler)
        when_imported("torch", _hook_torch)


def open_ledger(folder: str, rank: int, world_size: int) -> None:
    recording.seat = (rank, world_size)
    pid = os.getpid()
    stem = os.path.join(folder, f"rank-{rank}-{pid}-{os.urandom(2).hex()}")
    try:
        _listen(stem)
        ledger = Writer(stem, {"rank": rank, "world_size": world_size, "pid": pid})
    except OSError as error:
        recording.warn(f"cannot record in {folder} ({error.strerror})")
        return
    recording.active = recording.Recorder(ledger)
    if _unhookable:
        recording.give_up(RuntimeError(_unhookable))


def record_fatal_signals() -> None:
    """Have the run folder say where a segfault or an abort happened."""
    if _dumps is not None:
        faulthandler.enable(_dumps, all_threads=True)


def _listen(stem: str) -> None:
    """Answer requests for stacks, and note the signals that the job handles."""
    global _dumps
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    _dumps = os.open(stem + records.STACKS, flags, 0o666)
    faulthandler.register(stacks.DUMP_SIGNAL, _dumps, all_threads=True)
    if not faulthandler.is_enabled():
        record_fatal_signals()
    handled = os.open(stem + records.SIGNALS, flags | os.O_NONBLOCK, 0o666)
    with contextlib.suppress(ValueError):  # not the main thread
        theirs = signal.set_wakeup_fd(handled, warn_on_full_buffer=False)
        if theirs == -1:
            _wakeup_fds.add(handled)
        else:
            signal.set_wakeup_fd(theirs)


def _keep_dump_handler(original: Callable[..., Any], signalnum: int, handler: Any) -> Any:
    """Lightning ends `fit` by restoring every signal's handler, and Python does not know of faulthandler's."""
    __tracebackhide__ = True
    if signalnum == stacks.DUMP_SIGNAL and handler == signal.SIG_DFL:
        return signal.SIG_DFL
    return original(signalnum, handler)


def _forget_parent() -> None:
    """A forked child keeps answering for its stack, but is not the rank."""
    if recording.active:
        recording.active.writer.close()
    recording.active = recording.seat = None
    if _wakeup_fds:
        with contextlib.suppress(ValueError):
            current = signal.set_wakeup_fd(-1)
            if current not in _wakeup_fds:
                signal.set_wakeup_fd(current)
        _wakeup_fds.clear()


def _hook_torch(torch: ModuleType) -> None:
    global _unhookable
    try:
        version = str(torch.__version__)
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
            raise RuntimeError(f"recording needs torch 2.4 or later, and this is {version}")
        if not torch.distributed.is_available():
            raise RuntimeError("this build of torch has no torch.distributed")
        from hangproof.rank import groups, kernels, landmarks, teardown, waits
        from hangproof.rank.adapters import lightning

        hide_modules_from_dynamo(recording, sites, writer, frames, groups, kernels, landmarks, waits)
        for part in (kernels, groups, waits, landmarks, teardown, lightning):
            part.install()
    except Exception as error:
        _unhookable = str(error)
        recording.give_up(error)
