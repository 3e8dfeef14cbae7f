"""Record every `c10d::*` operator at the dispatcher, which DDP's C++ reducer also goes through."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._C._distributed_c10d import ProcessGroup

from hangproof.ledger.records import ACCEPTED, RETURNED
from hangproof.model.operations import MESSAGE_OPS, UNKNOWN
from hangproof.rank import groups, queueing, waits
from hangproof.rank import recorder as recording
from hangproof.rank.patching import hide_from_dynamo
from hangproof.rank.record import native
from hangproof.rank.recorder import Channel, Recorder, ThreadState

# The start of an operator's name, what users call it, and the argument whose size ranks must agree on.
# Gathers and scatters are measured whole, as NCCL lets their parts differ.
_KINDS = (
    ("allreduce", "all_reduce", 0),
    ("allgather", "all_gather", 0),
    ("reduce_scatter", "reduce_scatter", 1),
    ("alltoall", "all_to_all", 1),
    ("monitored_barrier", "monitored_barrier", 0),
    ("barrier", "barrier", 0),
    ("broadcast", "broadcast", 0),
    ("gather", "gather", 1),
    ("scatter", "scatter", 0),
    ("reduce", "reduce", 0),
    ("send", "send", 0),
    ("recv", "recv", 0),
)
_REDUCE_OPS = ("SUM", "AVG", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "PREMUL_SUM")
_BACKWARD = "_engine_run_backward"
intercept: Callable[..., Any] | None = None  # set where faults are injected
_libraries: list[Any] = []  # a kernel lasts as long as its library


class _Layout(NamedTuple):
    """Where an operator's arguments are; None for those that it lacks."""

    op: str
    data: int
    sized: bool
    group: int
    reduce_op: int | None
    peer: int | None
    tag: int | None
    splits: int | None
    timeout: int | None
    async_op: int | None


def install() -> None:
    library = torch.library.Library("c10d", "IMPL")
    _libraries.append(library)
    native.load(torch, recording, sys.modules[__name__])
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::"):
            name, _, overload = qualified[6:].partition(".")
            operator = getattr(getattr(torch.ops.c10d, name), overload or "default")
            layout = _layout(name, [argument.name for argument in operator._schema.arguments])
            if layout:
                repeats = native.module and layout.op not in (*MESSAGE_OPS, "monitored_barrier")
                key = native.PYTHON_KEY if repeats else "BackendSelect"
                library.impl(qualified[6:], _kernel(operator, layout, bool(repeats)), key, with_keyset=True)
                if repeats:
                    reduce_at = layout.reduce_op or -1
                    native.module.add_kernel(f"c10d::{name}", overload, layout.data, layout.group, reduce_at)


def _layout(name: str, arguments: list[str]) -> _Layout | None:
    def at(*names: str) -> int | None:
        return next((arguments.index(name) for name in names if name in arguments), None)

    group = at("process_group")
    if group is None:
        return None
    known = next((kind[1:] for kind in _KINDS if name.lstrip("_").startswith(kind[0])), None)
    op, data = known or (name.strip("_"), 0)
    splits = at("output_split_sizes")
    sized = known is not None and "barrier" not in op and (op != "all_to_all" or splits is not None)
    peer = at("root_rank", "dst", "src")
    return _Layout(
        op, data, sized, group, at("reduce_op"), peer, at("tag"), splits, at("timeout"), at("async_op")
    )


def _kernel(operator: Any, layout: _Layout, teaches: bool) -> Callable[..., Any]:
    """This runs for every collective that the compiled part has not been taught, so each call in it counts."""
    redispatch = operator._handle.redispatch_boxed if hasattr(operator, "_handle") else operator.redispatch
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    op, data, sized, group_at, reduce_at, peer_at, tag_at, splits_at, timeout_at, async_at = layout
    is_barrier, blocks = "barrier" in op, op == "monitored_barrier"
    groups_of, unbox = groups.groups_of, ProcessGroup.unbox

    def record(
        recorder: Recorder, thread: ThreadState, args: tuple[Any, ...], caller: FrameType | None
    ) -> Channel | None:
        tensor = args[data]
        if type(tensor) is list and len(tensor) == 1:
            tensor = tensor[0]
        tensor, count = _measure(tensor) if type(tensor) is list else (tensor, tensor.numel())
        device = "meta" if tensor is None else "cpu" if tensor.is_cpu else tensor.device.type
        group = unbox(args[group_at])
        channel = None if device == "meta" else groups_of(recorder).channel(recorder, group, device)
        if channel is None:
            return None
        if not sized or (splits_at and (args[splits_at] or args[splits_at + 1])):
            count = UNKNOWN
        reduce_op = reduce_at and _reduce_op(thread.options, args[reduce_at])
        key = (op, None if is_barrier else tensor.dtype, reduce_op, peer_at and args[peer_at])
        operation = channel.operations.get(key)
        if operation is None:
            operation = channel.operations[key] = _define(recorder, channel, *key)
        if channel.queues:
            is_sync = async_at is not None and len(args) > async_at and not args[async_at]
            call = queueing.Described(channel, operation, count, op, is_sync)
            thread.last = queueing.calling(recorder, call, caller, group, tensor.device)
        else:
            pending = recorder.called(channel, operation, count, caller, tag_at and args[tag_at])
            if timeout_at and len(args) > timeout_at and args[timeout_at] > 0:
                thread.last = (pending[0], args[timeout_at])
        if teaches and intercept is None and caller:
            _teach(recorder, channel, group, op, operation, count, caller)
        return channel

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        recorder = recording.active
        if recorder is None:
            return redispatch(keys & below, *args, **kwargs)
        thread, caller = recorder.local.state, _getframe().f_back
        if intercept is not None:
            if not thread.intercepted:
                return intercept(op, operator, functools.partial(resume, keys, caller, kwargs), args)
            caller = thread.intercepted.pop()
        try:
            channel = record(recorder, thread, args, caller)
        except Exception as error:
            recording.give_up(error)
            channel = None
        pending = thread.last
        if channel is None or pending is None:
            return redispatch(keys & below, *args, **kwargs)
        if channel.queues:
            return queueing.call(
                recorder, channel, pending, functools.partial(redispatch, keys & below, *args, **kwargs)
            )
        if blocks:
            recorder.waiting(pending)
        try:
            result = redispatch(keys & below, *args, **kwargs)
        except BaseException:
            recorder.rejected(pending, None if op in MESSAGE_OPS else channel)
            raise
        recorder.note(RETURNED if blocks else ACCEPTED, 0, pending[0])
        if thread.blocking:
            recorder.waiting(pending)
        elif op == "all_reduce" and (caller is None or caller.f_code.co_name == _BACKWARD):
            waits.at_end_of_backward(recorder, pending)
        return result

    def resume(keys: Any, caller: FrameType | None, kwargs: dict[str, Any], *args: Any) -> Any:
        __tracebackhide__ = True
        if recording.active:
            recording.active.thread.intercepted.append(caller)
        return kernel(keys, *args, **kwargs)

    hide_from_dynamo(record, kernel, resume, callees=True)
    return kernel


def _teach(
    recorder: Recorder, channel: Channel, group: Any, op: str, operation: int, count: int, caller: FrameType
) -> None:
    """Let the compiled part record this call from now on, if its records would always be the same."""
    pending, site = recorder.thread.last, recorder.steady_site(caller)
    queued = pending if type(pending) is queueing.Queued else None
    if pending and site and not (queued and (queued.first or op == "barrier")):
        in_backward = op == "all_reduce" and not queued and caller.f_code.co_name == _BACKWARD
        after, holds = waits.at_end_of_backward if in_backward else None, queued and queued.is_sync
        native.module.learn(group, channel, pending, after, operation, site, count != UNKNOWN, queued, holds)


def _measure(tensors: list[Any]) -> tuple[Any, int]:
    """One of the tensors in a nest of lists, and the number of elements in them all."""
    tensor, total = None, 0
    for item in tensors:
        tensor, count = _measure(item) if type(item) is list else (item, item.numel())
        total += count
    return tensor, total


def _reduce_op(options: Any, boxed: Any) -> int | None:
    given = getattr(options, "reduceOp", None)
    if given is not None:
        return hash(given)  # its number, at a twentieth of the cost of asking the boxed one
    try:
        return int(boxed.op())
    except AttributeError:  # older releases do not show it
        return None


def _define(recorder: Recorder, channel: Channel, op: str, dtype: Any, reduce_op: Any, peer: Any) -> int:
    members = channel.group.members
    return recorder.operation(
        channel,
        op,
        str(dtype).removeprefix("torch.") if dtype else "",
        dtype.itemsize if dtype else 0,
        "" if reduce_op is None else dict(enumerate(_REDUCE_OPS)).get(reduce_op, str(reduce_op)),
        members[peer] if peer is not None and 0 <= peer < len(members) else UNKNOWN,
    )
