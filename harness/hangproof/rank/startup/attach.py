"""Switch recording on in this process: the hooks once, a ledger per rank."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal
import sys
from types import ModuleType

from hangproof.ledger import records, writer
from hangproof.ledger.writer import Writer
from hangproof.model import frames
from hangproof.rank import caught, loop_keys, sites
from hangproof.rank import recorder as recording
from hangproof.rank.patching import hide_modules_from_dynamo, when_imported
from hangproof.rank.startup import stack_dumps

_OLDEST_TORCH = (2, 4)
_OLDEST_PYTHON = (3, 9)
_hooked = False
_unhookable = ""
_wakeup_fds: set[int] = set()


def install_hooks() -> None:
    """Hook torch when it is imported. The hooks do nothing until a ledger is opened."""
    global _hooked
    if not _hooked:
        _hooked = True
        os.register_at_fork(after_in_child=close_ledger)  # a child keeps answering for its stack
        when_imported("torch", _hook_torch)


def open_ledger(folder: str, rank: int, world_size: int, **facts: object) -> None:
    """`facts` go in the ledger's header."""
    close_ledger()
    recording.seat = (rank, world_size)
    pid = os.getpid()
    stem = os.path.join(folder, f"rank-{rank}-{pid}-{os.urandom(2).hex()}")
    try:
        _listen(stem)
        ledger = Writer(stem, {"rank": rank, "world_size": world_size, "pid": pid, **facts})
    except OSError as error:
        recording.warn(f"cannot record in {folder} ({error.strerror})")
        return
    recording.active = recording.Recorder(ledger)
    caught.install()
    _admit_missing_hooks()


def close_ledger() -> None:
    if recording.active:
        recording.active.writer.close()
    recording.active = recording.seat = None
    if _wakeup_fds:
        with contextlib.suppress(ValueError):
            current = signal.set_wakeup_fd(-1)
            if current not in _wakeup_fds:
                signal.set_wakeup_fd(current)
        _wakeup_fds.clear()


def _listen(stem: str) -> None:
    """Answer requests for stacks, and note the signals that the job handles."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_APPEND
    stack_dumps.answer_in(os.open(stem + stack_dumps.SUFFIX, flags, 0o666))
    if not faulthandler.is_enabled():
        stack_dumps.record_fatal_signals()
    handled = os.open(stem + records.SIGNALS, flags | os.O_NONBLOCK, 0o666)
    with contextlib.suppress(ValueError):  # not the main thread
        theirs = signal.set_wakeup_fd(handled, warn_on_full_buffer=False)
        if theirs == -1:
            _wakeup_fds.add(handled)
        else:
            signal.set_wakeup_fd(theirs)


def _hook_torch(torch: ModuleType) -> None:
    global _unhookable
    try:
        version = str(torch.__version__)
        if tuple(map(int, version.split(".")[:2])) < _OLDEST_TORCH:
            raise RuntimeError(f"recording needs torch 2.4 or later, and this is {version}")
        if sys.version_info[:2] < _OLDEST_PYTHON:
            raise RuntimeError("recording needs Python 3.9 or later")
        if not torch.distributed.is_available():
            raise RuntimeError("this build of torch has no torch.distributed")
        from hangproof.rank import accelerators, groups, kernels, landmarks, queueing, teardown, waits
        from hangproof.rank.adapters import fsdp, huggingface, lightning

        hide_modules_from_dynamo(recording, sites, caught, loop_keys, writer, frames)
        hide_modules_from_dynamo(groups, kernels, landmarks, waits, queueing, accelerators)
        for part in (kernels, groups, waits, queueing, landmarks, teardown, fsdp, lightning, huggingface):
            part.install()
    except Exception as error:
        _unhookable = str(error)
        _admit_missing_hooks()


def _admit_missing_hooks() -> None:
    """The ledger stays open, for how the rank ends."""
    if _unhookable and recording.active:
        recording.active.define("gap", reason=f"{_unhookable}, so there are only timeouts and stacks")
