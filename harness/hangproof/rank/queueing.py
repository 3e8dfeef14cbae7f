"""Record calls on a backend that only queues them, as NCCL does.

The host waits in three places: while a group connects, in a barrier, and in a wait with a timeout. Any other
wait only *holds* the device's later work, and the host blocks afterwards, where nothing is recorded.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from hangproof.ledger import records
from hangproof.model.operations import MESSAGE_OPS
from hangproof.rank import recorder as recording
from hangproof.rank.accelerators import BY_BACKEND, Accelerator
from hangproof.rank.first_call import FirstCall
from hangproof.rank.patching import wrap
from hangproof.rank.recorder import Channel, Recorder

if TYPE_CHECKING:
    from hangproof.rank.recorder import Pending


class Queued(NamedTuple):
    """A `Pending` that says how to wait for it."""

    number: int
    timeout_ms: int
    op: str = ""
    is_sync: bool = False
    batch: tuple[int, ...] = ()  # the calls that one Work stands for, if they were coalesced
    first: FirstCall | None = None


class Described(NamedTuple):
    channel: Channel
    operation: int
    elements: int
    op: str
    is_sync: bool


def install() -> None:
    for owner in (dist, c10d):
        wrap(owner, "destroy_process_group", _leaving)
    follow_graphs(torch.cuda.CUDAGraph)


def follow_graphs(graph_class: type) -> None:
    """A captured call does not run then. It takes its slot each time that the graph is replayed."""
    wrap(graph_class, "capture_begin", _begin_capture)
    wrap(graph_class, "capture_end", _end_capture)
    wrap(graph_class, "replay", _replay)


def calling(
    recorder: Recorder, call: Described, caller: FrameType | None, group: Any, device: torch.device
) -> Queued | None:
    """Before the call. None if it goes into a graph."""
    channel, op = call.channel, call.op
    accelerator = BY_BACKEND[channel.group.backend]
    if recorder.capture is not None and accelerator.is_capturing():
        recorder.capture.append(call)
        return None
    pending = _called(recorder, call, caller)
    first, connects = None, False
    if not channel.connected:
        # A barrier's tensor need not be on the device that it uses.
        place(recorder, pending, "" if op == "barrier" else identity(accelerator, device))
        connects = op not in MESSAGE_OPS and accelerator.bound(group.bound_device_id) is None
    if op not in MESSAGE_OPS and FirstCall not in recorder.memory:
        with contextlib.suppress(RuntimeError):  # the call itself will say what is wrong with the device
            if not accelerator.is_capturing():
                first = FirstCall(recorder, accelerator, pending[0], accelerator.mark(device))
        recorder.memory[FirstCall] = first
    if connects or (op == "barrier" and call.is_sync):
        recorder.waiting(pending)
    return Queued(pending[0], pending[1], op, call.is_sync, first=first)


def call(recorder: Recorder, channel: Channel, queued: Any, make: Callable[[], Any]) -> Any:
    __tracebackhide__ = True
    thread, blocks = recorder.thread, queued.op == "barrier" and queued.is_sync
    try:
        result = make()
    except BaseException:
        recorder.rejected(queued, None if queued.op in MESSAGE_OPS else channel)
        if queued.first:
            queued.first.is_over = True
        raise
    channel.connected = True
    if queued.first:
        queued.first.is_queued, queued.first.is_over = True, blocks
    recorder.note(records.RETURNED if blocks else records.ACCEPTED, index=queued.number)
    if thread.batch is not None:
        thread.batch.append(queued.number)
    elif not blocks and (queued.is_sync or thread.options is None):  # C++ callers wait out of our sight
        hold(recorder, queued)
    return result


def hold(recorder: Recorder, queued: Queued) -> None:
    for number in queued.batch or (queued.number,):
        recorder.note(records.HELD, index=number)


def identity(accelerator: Accelerator, device: torch.device) -> str:
    try:
        return accelerator.identify(device)
    except (AssertionError, RuntimeError):  # there is no such device, which torch is about to say
        return ""


def place(recorder: Recorder, pending: Pending, device: str) -> None:
    """Say that this call connects its group, and on which device."""
    recorder.writer.write(records.PLACED, 0, 0, recorder.writer.define("device", name=device), pending[0])


def _called(recorder: Recorder, call: Described, caller: FrameType | None) -> Pending:
    tag = 0 if call.op in MESSAGE_OPS else None  # NCCL ignores tags
    return recorder.called(call.channel, call.operation, call.elements, caller, tag)


def _leaving(original: Callable[..., Any], group: Any = None) -> Any:
    """NCCL may keep a rank in here until its peers come too, so its exit cannot be waited for."""
    __tracebackhide__ = True
    recorder = recording.active
    if recorder and (group is None or group is c10d.GroupMember.WORLD):
        for channel in recorder.channels:
            if channel.connected:
                channel.connected = False
                recorder.note(records.LEFT, next(iter(channel.operations.values())))
    return original(group)


def _begin_capture(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    result = original(graph, *args, **kwargs)
    if recording.active:
        recording.active.capture = recording.active.graphs[graph] = []
    return result


def _end_capture(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    try:
        return original(graph, *args, **kwargs)
    finally:
        if recording.active:
            recording.active.capture = None


def _replay(original: Callable[..., Any], graph: Any) -> Any:
    __tracebackhide__ = True
    recorder = recording.active
    calls = recorder.graphs.get(graph) if recorder else None
    result = original(graph)
    if recorder and calls:
        try:
            numbers = [_called(recorder, call, sys._getframe())[0] for call in calls]
            for kind in (records.ACCEPTED, records.HELD):
                for number in numbers:
                    recorder.note(kind, index=number)
        except Exception as error:
            recording.give_up(error)
    return result
