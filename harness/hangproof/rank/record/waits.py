"""Record when a rank starts and stops waiting for a call. No Work or future is held, or given a callback."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ProcessGroup, Reducer, Store, Work
from torch.distributed import distributed_c10d as c10d

from hangproof.ledger import records
from hangproof.model.operations import STORE_WAIT, Group
from hangproof.rank.patching import hide_from_dynamo, wrap
from hangproof.rank.record import async_calls
from hangproof.rank.record.async_calls import QueuedCall
from hangproof.rank.record.calls import Pending, milliseconds
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks
_STARTS_WORK = ("all", "barrier", "broadcast", "gather", "scatter", "reduce", "send", "recv")
_C10D_GLOBALS = vars(c10d)

if TYPE_CHECKING:
    _IfDropped = Callable[[int, Pending], Callable[[object], None]] | None


def install() -> None:
    for name in list(vars(ProcessGroup)):
        if name.lstrip("_").startswith(_STARTS_WORK):
            dropped = if_dropped(name)
            _replace(ProcessGroup, name, remembering_work(getattr(ProcessGroup, name), dropped), dropped)
    _replace(Work, "wait", _recorded_wait(Work.wait), None)
    wrap(Work, "get_future", _remembering_future)
    wrap(torch._C.Future, "wait", _future_wait)
    wrap(ProcessGroup, "_start_coalescing", start_batch)
    wrap(ProcessGroup, "_end_coalescing", end_batch)
    wrap(dist, "_broadcast_coalesced", _blocking)
    wrap(dist, "_verify_params_across_processes", _blocking)
    wrap(Reducer, "_rebuild_buckets", _blocking)
    for name in ("wait", "get"):
        wrap(Store, name, _store_wait)


def if_dropped(method: str) -> _IfDropped:
    """What makes the callback for a Work of this method that is freed, if that matters."""
    return _cancelling if method.startswith(("send", "recv")) else None


def _replace(owner: type, name: str, wrapper: Callable[..., Any], if_dropped: _IfDropped) -> None:
    if state.call_cache:
        wrapper = state.call_cache.wrap_method(name, getattr(owner, name), wrapper, if_dropped)
    setattr(owner, name, wrapper)


def at_end_of_backward(recorder: Recorder, pending: Pending) -> None:
    """Record DDP's wait for its reductions, by queueing a callback on each side of the one in which it waits."""

    def before() -> None:
        recorder.waiting(pending)
        queue(after)

    def after() -> None:
        recorder.waited(pending, failed=False)

    queue = torch.autograd.Variable._execution_engine.queue_callback
    with contextlib.suppress(RuntimeError):  # not in a backward pass after all
        queue(before)


def remembering_work(original: Callable[..., Any], if_dropped: _IfDropped) -> Callable[..., Any]:
    """Wrap a method that starts a call, to remember which call its Work belongs to."""

    def start(*args: Any, **kwargs: Any) -> Any:
        recorder = state.recorder
        if recorder is None:
            return original(*args, **kwargs)
        thread = recorder.local.state
        thread.last, thread.options = None, args[-1]
        try:
            work = original(*args, **kwargs)
        finally:
            thread.options = None
        if work is not None and thread.last is not None:
            is_queued = type(thread.last) is QueuedCall
            dropped = if_dropped(id(work), thread.last) if if_dropped and not is_queued else None
            recorder.started[id(work)] = (weakref.ref(work, dropped), thread.last)
        return work

    hide_from_dynamo(start, callees=True)
    return functools.wraps(original)(start)


def start_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    if state.recorder:
        state.recorder.thread.batch = []
    return result


def end_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Tie a batch's calls to its one Work. NCCL gives none if the stream already waits for them."""
    recorder = state.recorder
    if recorder is None:
        return original(*args, **kwargs)
    thread = recorder.thread
    numbers, last, thread.batch = tuple(thread.batch or ()), thread.last, None
    work = original(*args, **kwargs)
    if numbers:
        blocks = type(last) is QueuedCall and last.has_blocking_wait
        queued = QueuedCall(numbers[-1], 0, batch=numbers, has_blocking_wait=blocks)
        if work is None:
            async_calls.note_stream_wait(recorder, queued)
        else:
            recorder.started[id(work)] = (weakref.ref(work), queued)
    return work


def _cancelling(key: int, pending: Pending) -> Callable[[object], None]:
    """gloo cancels a send or a recv whose Work is freed."""
    return functools.partial(_dropped, key, pending)


def _dropped(key: int, pending: Pending, _: object) -> None:
    if state.recorder and state.recorder.started.pop(key, None):
        state.recorder.note(records.DROPPED, index=pending[0])


def _recorded_wait(original: Callable[..., Any]) -> Callable[..., Any]:
    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = state.recorder
        started = recorder.started.get(id(work)) if recorder else None
        if recorder is None or started is None or started[0]() is not work:
            return original(work, *args, **kwargs)
        pending, caller = started[1], sys._getframe().f_back
        timeout = milliseconds(args[0] if args else kwargs.get("timeout")) if args or kwargs else 0
        if type(pending) is QueuedCall and not timeout and pending.op != "barrier":
            if not pending.is_sync:  # which has held the stream already
                async_calls.note_stream_wait(recorder, pending)
            recorder.started.pop(id(work), None)
            if not pending.has_blocking_wait:
                return original(work, *args, **kwargs)
            async_calls.note_host_wait(recorder, pending)
        else:
            # torch's synchronous functions wait where they called, so the stack is already known.
            is_torch = caller and caller.f_globals is _C10D_GLOBALS
            recorder.waiting(pending, None if is_torch else caller, timeout)
        try:
            result = original(work, *args, **kwargs)
        except BaseException:
            recorder.waited(pending, failed=True)
            raise
        recorder.started.pop(id(work), None)
        if type(pending) is QueuedCall and _is_still_queued(recorder, pending, work):
            recorder.note(records.ACCEPTED, 0, pending[0])
            async_calls.note_stream_wait(recorder, pending)
        else:
            recorder.note(records.RETURNED, 0, pending[0])
        return result

    hide_from_dynamo(wait, callees=True)
    return functools.wraps(original)(wait)


def _remembering_future(original: Callable[..., Any], work: Any) -> Any:
    """Remember which call a future belongs to. That of a queued call is complete at once, so it is left out."""
    future, recorder = original(work), state.recorder
    started = recorder.started.get(id(work)) if recorder else None
    if recorder and started and started[0]() is work and type(started[1]) is not QueuedCall:
        recorder.started[id(future)] = (weakref.ref(future), started[1])
    return future


def _future_wait(original: Callable[..., Any], future: Any) -> Any:
    recorder = state.recorder
    started = recorder.started.get(id(future)) if recorder else None
    # On gloo's own threads, a callback only asks for the value.
    is_main = threading.get_ident() == threading.main_thread().ident
    if recorder is None or started is None or started[0]() is not future or not is_main:
        return original(future)
    recorder.started.pop(id(future), None)
    recorder.waiting(started[1], sys._getframe())
    failed = True
    try:
        result = original(future)
        failed = False
        return result
    finally:
        recorder.waited(started[1], failed)


def _is_still_queued(recorder: Recorder, queued: QueuedCall, work: Any) -> bool:
    """Whether a wait for an asynchronous barrier has only ordered the streams. Backends differ in that."""
    if queued.op != "barrier" or queued.is_sync or recorder.capture is not None:
        return False
    try:
        return not work.is_completed()
    except RuntimeError:
        return False


def _blocking(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """For C++ functions that wait for each call that they make, where Python cannot see it."""
    recorder = state.recorder
    if recorder is None:
        return original(*args, **kwargs)
    thread = recorder.thread
    thread.last, thread.blocking = None, True
    failed = True
    try:
        result = original(*args, **kwargs)
        failed = False
        return result
    finally:
        thread.blocking = False
        if thread.last is not None and type(thread.last) is not QueuedCall:
            recorder.waited(thread.last, failed)


def _store_wait(original: Callable[..., Any], store: Any, *args: Any, **kwargs: Any) -> Any:
    recorder = state.recorder
    if recorder is None:
        return original(store, *args, **kwargs)
    try:
        group_state = recorder.groups.store = recorder.groups.store or recorder.add_group(
            Group("store", (), 0, ""), 0
        )
        if not group_state.operations:
            group_state.operations[()] = recorder.operation(group_state, STORE_WAIT)
        pending = recorder.called(group_state, group_state.operations[()], 0, sys._getframe(), tag=0)
    except Exception as error:
        recorder.give_up(error)
        return original(store, *args, **kwargs)
    recorder.waiting(pending)
    failed = True
    try:
        result = original(store, *args, **kwargs)
        failed = False
        return result
    finally:
        recorder.waited(pending, failed)
