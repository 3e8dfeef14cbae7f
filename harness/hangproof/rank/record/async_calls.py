"""Record calls on a backend that only queues them, as NCCL does.

The host waits in three places: while a group connects, in a barrier, and in a wait with a timeout. Any other
wait only *holds* the device's later work, and the host blocks afterwards, where nothing is recorded.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Work
from torch.distributed import distributed_c10d as c10d

from hangproof.ledger import records
from hangproof.model.operations import P2P_OPS
from hangproof.rank.patching import wrap
from hangproof.rank.record.accelerators import Accelerator
from hangproof.rank.record.calls import CallArguments, GroupState, Pending
from hangproof.rank.record.first_call import FirstCall
from hangproof.rank.record.recorder import Recorder, ThreadState
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks
_NO_SUCH_DEVICE = (AssertionError, RuntimeError, ValueError)  # the call itself will say what is wrong


class QueuedCall(NamedTuple):
    """A `Pending` that says how to wait for it."""

    number: int
    timeout_ms: int
    op: str = ""
    is_sync: bool = False
    batch: tuple[int, ...] = ()  # the calls that one Work stands for, if they were coalesced
    has_blocking_wait: bool = False
    first: FirstCall | None = None


def install() -> None:
    for owner in (dist, c10d):
        wrap(owner, "destroy_process_group", _leaving)
        wrap(owner, "_time_estimator", _simulating)
    follow_graphs(torch.cuda.CUDAGraph)
    if graph_class := getattr(getattr(torch, "xpu", None), "XPUGraph", None):
        follow_graphs(graph_class)


def follow_graphs(graph_class: type) -> None:
    """Record a captured call each time that its graph is replayed, and not at the capture, where it does not run."""
    wrap(graph_class, "capture_begin", _begin_capture)
    wrap(graph_class, "capture_end", _end_capture)
    wrap(graph_class, "replay", _replay)


def record_call(
    recorder: Recorder, call: CallArguments, caller: FrameType | None, group: Any, device: torch.device
) -> QueuedCall | None:
    """Record a call before it is made. None if it goes into a graph."""
    group_state, op = call.group_state, call.op
    accelerator = group_state.accelerator
    assert accelerator
    if recorder.capture is not None and accelerator.is_capturing():
        recorder.capture.append(call)
        return None
    pending = _called(recorder, call, caller)
    first, connects = None, False
    if not group_state.connected:
        # A barrier's tensor need not be on the device that it uses.
        note_device(recorder, pending, "" if op == "barrier" else device_name(accelerator, device))
        connects = op not in P2P_OPS and accelerator.bound(getattr(group, "bound_device_id", None)) is None
    if op not in P2P_OPS and not recorder.has_queued_a_collective:
        with contextlib.suppress(*_NO_SUCH_DEVICE):
            if not accelerator.is_capturing():
                first = FirstCall(recorder, pending[0], accelerator.mark(device))
        recorder.has_queued_a_collective = True
    if call.is_sync and group_state.has_blocking_wait and op != "barrier":
        recorder.note(records.HELD, index=pending[0])
        note_host_wait(recorder, pending)
    elif connects or (op == "barrier" and call.is_sync):
        recorder.waiting(pending)
    return QueuedCall(pending[0], pending[1], op, call.is_sync, (), group_state.has_blocking_wait, first)


def make_call(
    recorder: Recorder, group_state: GroupState, queued: Any, data: Any, make: Callable[[], Any]
) -> Any:
    """Make a call that `record_call` has recorded, and record what became of it."""
    thread = recorder.thread
    try:
        result = make()
    except BaseException:
        recorder.rejected(queued, None if queued.op in P2P_OPS else group_state)
        if queued.first:
            queued.first.stop()
        raise
    group_state.connected = True
    # A backend that gives a Work for a synchronous barrier blocks only when that is waited for.
    has_blocked = queued.op == "barrier" and queued.is_sync and _work_in(result) is None
    if queued.first:
        _follow_first(group_state, queued, _work_in(result), data, has_blocked)
    recorder.note(records.RETURNED if has_blocked else records.ACCEPTED, index=queued.number)
    if thread.batch is not None:
        thread.batch.append(queued.number)
    elif not has_blocked and (queued.is_sync or thread.options is None):  # C++ callers wait out of our sight
        note_stream_wait(recorder, queued)
    return result


def _work_in(result: Any) -> Any:
    boxed = result[-1] if isinstance(result, tuple) else result
    return boxed if boxed is None or isinstance(boxed, Work) else Work.unbox(boxed)


def _follow_first(
    group_state: GroupState, queued: QueuedCall, work: Any, data: Any, has_blocked: bool
) -> None:
    """Tell the first collective's follower how to see its end, or else to stop."""
    accelerator, first = group_state.accelerator, queued.first
    assert accelerator and first
    while isinstance(data, list):
        data = data[-1] if data else None
    has_ended = None
    # Only some backends and releases can tell when a Work has ended, and not without their watchdog.
    with contextlib.suppress(AttributeError, *_NO_SUCH_DEVICE):
        if queued.is_sync and not has_blocked:
            has_ended = accelerator.mark(data.device)  # it is on the current stream
        elif work is not None and not queued.has_blocking_wait:
            has_ended = accelerator.follow(work)
    if has_ended:
        first.queued(has_ended)
    else:
        first.stop()


def note_host_wait(recorder: Recorder, pending: Pending) -> None:
    """Record a wait that proves nothing, and so has no timeout: NCCL may buffer what it is for."""
    recorder.waiting((pending[0], 0))


def note_stream_wait(recorder: Recorder, queued: QueuedCall) -> None:
    """Record that the device's later work waits for this call."""
    for number in queued.batch or (queued.number,):
        recorder.note(records.HELD, index=number)


def device_name(accelerator: Accelerator, device: torch.device) -> str:
    try:
        return accelerator.identify(device)
    except _NO_SUCH_DEVICE:
        return ""


def note_device(recorder: Recorder, pending: Pending, device: str) -> None:
    """Record that this call connects its group, and on which device."""
    recorder.writer.write(records.PLACED, 0, 0, recorder.writer.define("device", name=device), pending[0])


def _called(recorder: Recorder, call: CallArguments, caller: FrameType | None) -> Pending:
    tag = 0 if call.op in P2P_OPS else None  # NCCL ignores tags
    return recorder.called(call.group_state, call.operation, call.elements, caller, tag)


def _leaving(original: Callable[..., Any], group: Any = None) -> Any:
    """Record that the rank leaves its groups. NCCL may keep it in here until its peers come too."""
    recorder = state.recorder
    if recorder and (group is None or group is c10d.GroupMember.WORLD):
        recorder.note(records.DESTROYED)
        for group_state in recorder.groups.states:
            if group_state.connected:
                group_state.connected = False
                recorder.note(records.LEFT, next(iter(group_state.operations.values())))
    return original(group)


@contextlib.contextmanager
def _simulating(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Record nothing while NCCL only estimates how long calls would take, as Inductor has it do."""
    thread = state.recorder.thread if state.recorder else ThreadState()
    with original(*args, **kwargs) as estimate:
        thread.simulates = True
        try:
            yield estimate
        finally:
            thread.simulates = False


def _begin_capture(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    if state.recorder and state.recorder.before_capture:
        state.recorder.before_capture()
    result = original(graph, *args, **kwargs)
    if state.recorder:
        state.recorder.capture = state.recorder.graphs[graph] = []
    return result


def _end_capture(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(graph, *args, **kwargs)
    finally:
        if state.recorder:
            state.recorder.capture = None


def _replay(original: Callable[..., Any], graph: Any) -> Any:
    recorder = state.recorder
    calls = recorder.graphs.get(graph) if recorder else None
    result = original(graph)
    if recorder and calls:
        try:
            numbers = [_called(recorder, call, sys._getframe())[0] for call in calls]
            for kind in (records.ACCEPTED, records.HELD):
                for number in numbers:
                    recorder.note(kind, index=number)
        except Exception as error:
            recorder.give_up(error)
    return result
