"""Record how a watched rank ends. Under `hangproof run`, `startup/main.py` is on the stack to see it."""

from __future__ import annotations

import os
import sys
import threading
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangproof.ledger import exits, records
from hangproof.rank.patching import when_imported, wrap, wrap_builtin
from hangproof.rank.record.recorder import in_signal_handler
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks


def install() -> None:
    wrap(threading, "_shutdown", _shutting_down)  # the interpreter's first step out
    wrap_builtin(sys, "exit", _exit)
    wrap_builtin(os, "_exit", _exit_at_once)
    when_imported("multiprocessing.process", _hook_multiprocessing)


def recording_failure(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a rank's main function, to record what it raises before its caller catches that."""

    def run(*args: Any) -> Any:
        try:
            return function(*args)
        except BaseException as error:
            if state.recorder:
                state.recorder.failed(error)
            raise
        finally:
            if state.recorder:
                state.recorder.note(records.EXITING)

    return run


def _hook_multiprocessing(module: ModuleType) -> None:
    def bootstrap(original: Callable[..., int], process: Any, *args: Any, **kwargs: Any) -> int:
        process.run = recording_failure(process.run)
        status = original(process, *args, **kwargs)
        _note_status(status)
        return status

    wrap(module.BaseProcess, "_bootstrap", bootstrap)


def _shutting_down(original: Callable[[], None]) -> None:
    """Record why Python exits. It keeps an uncaught exception in `sys.last_value`, but nothing of a SystemExit."""
    if recorder := state.recorder:
        length, definition, status, is_outside_handlers = state.exit_request
        error = getattr(sys, "last_value", None)
        if error and error.__traceback__ and not error.__traceback__.tb_frame.f_back:  # pytest sets it too
            recorder.failed(error)
            status = 1
        elif definition and length == recorder.writer.length:
            recorder.note(records.FAILED, definition, is_outside_handlers)
        else:
            status = 0
        recorder.note(records.EXITING)
        _note_status(status)
    original()


def _exit(original: Callable[..., None], code: object = None) -> None:
    if (recorder := state.recorder) and threading.current_thread() is threading.main_thread():
        try:
            definition = recorder.sites.of_exit(sys._getframe(), code)
            status = code & 0xFF if isinstance(code, int) else int(code is not None)
            frames = [frame for frame, _ in traceback.walk_stack(sys._getframe())][::-1]
            state.exit_request = (recorder.writer.length, definition, status, not in_signal_handler(frames))
        except Exception as error:
            recorder.give_up(error)
    original(code)


def _exit_at_once(original: Callable[[int], None], status: int) -> None:
    _note_status(status)
    original(status)


def _note_status(status: object) -> None:
    if state.identity and state.watch_folder and isinstance(status, int):
        exits.add(state.watch_folder, os.getpid(), exits.STATUS, status & 0xFF)
