"""Open and close a rank's ledger, with its files for stacks and signals."""

from __future__ import annotations

import contextlib
import faulthandler
import json
import os
import signal
import sys

from hangproof.ledger import records
from hangproof.ledger.writer import Writer
from hangproof.model import ownership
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
        _find_users_program()
        facts = {**facts, "in_notebook": True} if _save_cells(stem) else facts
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


def _find_users_program() -> None:
    """Under `watch`, that is what Python was started with."""
    main = vars(sys.modules["__main__"]) if "__main__" in sys.modules and state.watch_folder else {}
    if spec := main.get("__spec__"):
        ownership.run_as_module(spec.name)
    elif file := main.get("__file__"):
        ownership.run_as_script(file)


def _save_cells(stem: str) -> bool:
    """Hand the supervisor the cells of the notebook that forked this rank, if one did. They are in no file."""
    if "IPython" not in sys.modules:
        return False
    entries = list(sys.modules["linecache"].cache.items())
    in_memory = {name: entry[2] for name, entry in entries if len(entry) == 4 and entry[1] is None}
    cells = {
        n: "".join(lines)
        for n, lines in in_memory.items()
        if not ownership.library_of(n) and not os.path.exists(n)
    }
    if cells:
        with open(stem + records.CELLS, "w") as file:
            json.dump(cells, file)
    return bool(cells)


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
