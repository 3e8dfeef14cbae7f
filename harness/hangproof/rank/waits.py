"""Record when a rank starts and stops waiting for a call. No Work is held and no future is touched."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import ProcessGroup, Reducer, Store, Work
from torch.distributed import distributed_c10d as c10d

from hangproof.ledger import records
from hangproof.model.operations import STORE_WAIT, Group
from hangproof.rank import queueing
from hangproof.rank import recorder as recording
from hangproof.rank.groups import milliseconds
from hangproof.rank.patching import hide_from_dynamo, wrap
from hangproof.rank.queueing import Queued
from hangproof.rank.record import native

if TYPE_CHECKING:
    from hangproof.rank.recorder import Pending, Recorder

_STARTS_WORK = ("all", "barrier", "broadcast", "gather", "scatter", "reduce", "send", "recv")
_C10D_GLOBALS = vars(c10d)


def install() -> None:
    for name in list(vars(ProcessGroup)):
        if name.lstrip("_").startswith(_STARTS_WORK):
            is_message = name.startswith(("send", "recv"))
            _replace(ProcessGroup, name, _tagging(getattr(ProcessGroup, name), is_message), not is_message)
    _replace(Work, "wait", _recorded_wait(Work.wait), True)
    wrap(ProcessGroup, "_start_coalescing", _start_batch)
    wrap(ProcessGroup, "_end_coalescing", _end_batch)
    wrap(dist, "_broadcast_coalesced", _blocking)
    wrap(dist, "_verify_params_across_processes", _blocking)
    wrap(Reducer, "_rebuild_buckets", _blocking)
    for name in ("wait", "get"):
        wrap(Store, name, _store_wait)


def _replace(owner: type, name: str, wrapper: Callable[..., Any], has_compiled_twin: bool) -> None:
    if has_compiled_twin and native.module:
        wrapper = native.module.method(name, getattr(owner, name), wrapper)
    setattr(owner, name, wrapper)


def at_end_of_backward(recorder: Recorder, pending: Pending) -> None:
    """DDP waits for its reductions in a callback that it queues after the last of them. Bracket it."""

    def before() -> None:
        recorder.waiting(pending)
        queue(after)

    def after() -> None:
        recorder.waited(pending, failed=False)

    queue = torch.autograd.Variable._execution_engine.queue_callback
    with contextlib.suppress(RuntimeError):  # not in a backward pass after all
        queue(before)


def _tagging(original: Callable[..., Any], is_message: bool) -> Callable[..., Any]:
    """Remember which call a Work belongs to."""

    def start(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        recorder = recording.active
        if recorder is None:
            return original(*args, **kwargs)
        thread = recorder.local.state
        thread.last, thread.options = None, args[-1]
        try:
            work = original(*args, **kwargs)
        finally:
            thread.options = None
        if work is not None and thread.last is not None:
            cancels = is_message and type(thread.last) is not Queued
            dropped = functools.partial(_dropped, id(work), thread.last) if cancels else None
            recorder.started[id(work)] = (weakref.ref(work, dropped), thread.last)
        return work

    hide_from_dynamo(start, callees=True)
    return functools.wraps(original)(start)


def _start_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    result = original(*args, **kwargs)
    if recording.active:
        recording.active.thread.batch = []
    return result


def _end_batch(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """NCCL gives one Work for all the calls of a batch, or none if the stream already waits for them."""
    __tracebackhide__ = True
    recorder = recording.active
    if recorder is None:
        return original(*args, **kwargs)
    thread = recorder.thread
    numbers, thread.batch = tuple(thread.batch or ()), None
    work = original(*args, **kwargs)
    if numbers:
        queued = Queued(numbers[-1], 0, batch=numbers)
        if work is None:
            queueing.hold(recorder, queued)
        else:
            recorder.started[id(work)] = (weakref.ref(work), queued)
    return work


def _dropped(key: int, pending: Pending, _: object) -> None:
    if recording.active and recording.active.started.pop(key, None):
        recording.active.note(records.DROPPED, index=pending[0])


def _recorded_wait(original: Callable[..., Any]) -> Callable[..., Any]:
    def wait(work: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        recorder = recording.active
        started = recorder.started.get(id(work)) if recorder else None
        if recorder is None or started is None or started[0]() is not work:
            return original(work, *args, **kwargs)
        pending, caller = started[1], sys._getframe().f_back
        timeout = milliseconds(args[0] if args else kwargs.get("timeout")) if args or kwargs else 0
        if type(pending) is Queued and not timeout and pending.op != "barrier":
            queueing.hold(recorder, pending)
            recorder.started.pop(id(work), None)
            return original(work, *args, **kwargs)
        # torch's synchronous functions wait where they called, so the stack is already known.
        recorder.waiting(pending, None if caller and caller.f_globals is _C10D_GLOBALS else caller, timeout)
        try:
            result = original(work, *args, **kwargs)
        except BaseException:
            recorder.waited(pending, failed=True)
            raise
        recorder.started.pop(id(work), None)
        recorder.note(records.RETURNED, 0, pending[0])
        return result

    hide_from_dynamo(wait, callees=True)
    return functools.wraps(original)(wait)


def _blocking(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    recorder = recording.active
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
        if thread.last is not None and type(thread.last) is not Queued:
            recorder.waited(thread.last, failed)


def _store_wait(original: Callable[..., Any], store: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    recorder = recording.active
    if recorder is None:
        return original(store, *args, **kwargs)
    try:
        channel = recorder.store = recorder.store or recorder.channel(Group("store", (), 0, ""), 0)
        if not channel.operations:
            channel.operations[()] = recorder.operation(channel, STORE_WAIT)
        pending = recorder.called(channel, channel.operations[()], 0, sys._getframe(), tag=0)
    except Exception as error:
        recording.give_up(error)
        return original(store, *args, **kwargs)
    recorder.waiting(pending)
    failed = True
    try:
        result = original(store, *args, **kwargs)
        failed = False
        return result
    finally:
        recorder.waited(pending, failed)
