"""Open and close a rank's ledger, with its files for stacks and signals."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import signal

from hangproof.ledger import records
from hangproof.ledger.writer import Writer
from hangproof.rank.record.recorder import Recorder, warn
from hangproof.rank.startup import stack_dumps
from hangproof.rank.state import state


def open_ledger(folder: str, rank: int, world_size: int, facts: dict[str, object]) -> None:
    """Give the process a new recorder, or warn that it cannot have one."""
    close_ledger()
    state.identity = (rank, world_size)
    pid = os.getpid()
    stem = os.path.join(folder, f"rank-{rank}-{pid}-{os.urandom(2).hex()}")
    try:
        _listen(stem)
        writer = Writer(stem, {"rank": rank, "world_size": world_size, "pid": pid, **facts})
    except OSError as error:
        warn(f"cannot record in {folder} ({error.strerror})")
        return
    state.recorder = Recorder(writer, detach=state.detach)


def reopen_ledger(stem: str, written: int, defined: int) -> Recorder:
    """Write on after these numbers of records and definitions."""
    _listen(stem)
    state.recorder = Recorder(Writer(stem, {}, written, defined), detach=state.detach)
    return state.recorder


def close_ledger() -> None:
    if state.recorder:
        state.recorder.writer.close()
    state.recorder = state.identity = None
    if state.wakeup_fd is not None:
        with contextlib.suppress(ValueError):  # not the main thread
            current = signal.set_wakeup_fd(-1)
            if current != state.wakeup_fd:
                signal.set_wakeup_fd(current)
        state.wakeup_fd = None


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
            state.wakeup_fd = handled
        else:
            signal.set_wakeup_fd(theirs)
