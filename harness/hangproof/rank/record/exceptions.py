"""Record exceptions that do not end the rank: caught, held up on their way out, or fatal only to a thread.

Python 3.12 can report each caught one at no other cost. Earlier releases could only by tracing, which would slow
the whole job, so there an exception is seen if its handler has a probe, or prints, logs or warns. That way may go
with Python 3.11.
"""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any

from hangproof.ledger import records
from hangproof.model.frames import frame_at
from hangproof.rank.patching import when_imported, wrap
from hangproof.rank.state import state

_FREE_TOOL_IDS = (4, 3)  # the others are set aside for debuggers, coverage and profilers


def install() -> None:
    wrap(threading.Thread, "join", _waiting)
    wrap(threading.Condition, "wait", _waiting)  # events, queues and futures
    when_imported("multiprocessing.process", lambda module: wrap(module.BaseProcess, "join", _waiting))
    when_imported("subprocess", lambda module: wrap(module.Popen, "wait", _waiting))
    monitoring: Any = getattr(sys, "monitoring", None)
    tool = next((tool for tool in _FREE_TOOL_IDS if monitoring and not monitoring.get_tool(tool)), None)
    if tool is not None:
        monitoring.use_tool_id(tool, "hangproof")
        monitoring.register_callback(tool, monitoring.events.EXCEPTION_HANDLED, _handled)
        monitoring.set_events(tool, monitoring.events.EXCEPTION_HANDLED)
        return
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError):
            wrap(stream, "write", _reporting)
    when_imported("logging", _hook_logging)


def _hook_logging(logging: ModuleType) -> None:
    wrap(logging.Logger, "callHandlers", _reporting)


def _reporting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    _note_in_flight()
    return original(*args, **kwargs)


def note_handled() -> None:
    """For the probe at the start of an `except` of the user's."""
    if not hasattr(sys, "monitoring"):
        _note_in_flight()


def _note_in_flight() -> None:
    error = sys.exc_info()[1]
    if error is not None and error.__traceback__:
        _handled(error.__traceback__.tb_frame.f_code, error.__traceback__.tb_lasti, error)


def _waiting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Record an exception that is in flight while the main thread waits, as in a `finally`."""
    __tracebackhide__ = True
    error, recorder = sys.exc_info()[1], state.recorder
    if error is None or recorder is None or threading.current_thread() is not threading.main_thread():
        return original(*args, **kwargs)
    recorder.note_exception(records.UNWINDING, error)
    del error
    try:
        return original(*args, **kwargs)
    finally:
        recorder.note(records.UNWINDING)


def _handled(code: CodeType, offset: int, error: BaseException) -> None:
    recorder = state.recorder
    is_error = isinstance(error, Exception) and not isinstance(error, (StopIteration, RecursionError))
    if not recorder or not is_error:
        return
    if not frame_at(code.co_filename, 0, "").library:
        recorder.caught(error, (id(code), offset))
    elif code.co_name == "_bootstrap_inner":  # where a thread's traceback is printed
        recorder.caught(error, (id(code), offset), records.THREAD_DIED)
