"""Record the exception that has ended a worker's task, until it takes the next.

A pool hands that on only when all its tasks are done, which is never if another rank waits for this one.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Callable
from typing import Any

from hangproof.ledger import records
from hangproof.model.frames import frame_at
from hangproof.model.tasks import is_a_worker_loop
from hangproof.rank.patching import wrap
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks


def install() -> None:
    """Each worker loop formats what it catches, to send it."""
    wrap(traceback, "format_exception", _formatting)


def _formatting(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    _, error, trace = sys.exc_info()
    if state.recorder and error and trace:
        catcher = trace.tb_frame.f_code
        if is_a_worker_loop(frame_at(catcher.co_filename, 0, catcher.co_name)):
            state.recorder.note_exception(records.UNWINDING, error)
            _forget_at_the_next_task()
    del error, trace
    return original(*args, **kwargs)


def _forget_at_the_next_task() -> None:
    connection = sys.modules["multiprocessing.connection"].Connection
    before = connection._recv_bytes

    def receive(original: Callable[..., Any], *args: Any) -> Any:
        received = original(*args)
        connection._recv_bytes = before
        if state.recorder:
            state.recorder.note(records.UNWINDING)
        return received

    wrap(connection, "_recv_bytes", receive)
