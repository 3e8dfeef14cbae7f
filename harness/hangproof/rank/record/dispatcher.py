"""Record every `c10d::*` operator at the dispatcher, which DDP's C++ reducer also goes through."""

from __future__ import annotations

import functools
from collections.abc import Callable
from sys import _getframe
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch._C._distributed_c10d import ProcessGroup

from hangproof.ledger.records import ACCEPTED, RETURNED
from hangproof.model.operations import P2P_OPS, UNKNOWN
from hangproof.rank.patching import hide_from_dynamo
from hangproof.rank.record import async_calls, groups, native, waits
from hangproof.rank.record.calls import CallArguments, GroupState
from hangproof.rank.record.recorder import Recorder, ThreadState
from hangproof.rank.state import state

# The start of an operator's name, what users call it, and the argument whose size ranks must agree on.
# Gathers and scatters are measured whole, as NCCL lets their parts differ.
_OPERATORS = (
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
    state.libraries.append(library)
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::"):
            name, _, overload = qualified[6:].partition(".")
            operator = getattr(getattr(torch.ops.c10d, name), overload or "default")
            layout = _layout(name, [argument.name for argument in operator._schema.arguments])
            if layout is None:
                continue
            # A monitored barrier has records that the cache cannot write.
            cache = None if layout.op == "monitored_barrier" else state.call_cache
            key = native.PYTHON_KEY if cache else "BackendSelect"
            library.impl(qualified[6:], _kernel(operator, layout, cache), key, with_keyset=True)
            if cache:
                cache.add_kernel(f"c10d::{name}", overload, layout.data, layout.group, layout.reduce_op or -1)


def kind_of(name: str) -> tuple[str, int] | None:
    """What users call an operator or a backend's method, and the argument whose size ranks must agree on."""
    return next((kind[1:] for kind in _OPERATORS if name.lstrip("_").startswith(kind[0])), None)


def _layout(name: str, arguments: list[str]) -> _Layout | None:
    def at(*names: str) -> int | None:
        return next((arguments.index(name) for name in names if name in arguments), None)

    group = at("process_group")
    if group is None:
        return None
    known = kind_of(name)
    op, data = known or (name.strip("_"), 0)
    splits = at("output_split_sizes")
    sized = known is not None and "barrier" not in op and (op != "all_to_all" or splits is not None)
    return _Layout(
        op=op,
        data=data,
        sized=sized,
        group=group,
        reduce_op=at("reduce_op"),
        peer=at("root_rank", "dst", "src"),
        tag=at("tag"),
        splits=splits,
        timeout=at("timeout"),
        async_op=at("async_op"),
    )


def _kernel(operator: Any, layout: _Layout, cache: native.CallCache | None) -> Callable[..., Any]:
    """Make an operator's kernel. It runs for every call that is not cached, so each step in it counts."""
    redispatch = operator._handle.redispatch_boxed if hasattr(operator, "_handle") else operator.redispatch
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    op, data, sized, group_at, reduce_at, peer_at, tag_at, splits_at, timeout_at, async_at = layout
    is_barrier, blocks, is_p2p = "barrier" in op, op == "monitored_barrier", op in P2P_OPS
    state_of, unbox = groups.state_of, ProcessGroup.unbox

    def record(
        recorder: Recorder, thread: ThreadState, args: tuple[Any, ...], caller: FrameType | None
    ) -> GroupState | None:
        """Record the call, and leave it in `thread.last`. None if it moves no data."""
        tensor = args[data]
        if type(tensor) is list and len(tensor) == 1:
            tensor = tensor[0]
        tensor, count = _measure(tensor) if type(tensor) is list else (tensor, tensor.numel())
        device = "meta" if tensor is None else "cpu" if tensor.is_cpu else tensor.device.type
        group = unbox(args[group_at])
        group_state = None if device == "meta" else state_of(recorder, group, device)
        if group_state is None or thread.simulates:
            return None
        dtype = None if is_barrier or not count else tensor.dtype  # an empty tensor's makes no difference
        if not sized or (splits_at and (args[splits_at] or args[splits_at + 1])):
            count = UNKNOWN
        reduce_op = _reduce_op(thread.options, args[reduce_at]) if reduce_at else None
        is_batched = is_p2p and group_state.queues and thread.batch is not None
        key = (op, dtype, reduce_op, args[peer_at] if peer_at else None, is_batched)
        operation = group_state.operations.get(key)
        if operation is None:
            operation = group_state.operations[key] = define(recorder, group_state, *key)
        tag = (0 if group_state.queues else args[tag_at]) if tag_at else None  # NCCL ignores tags
        if group_state.queues:
            is_sync = async_at is not None and len(args) > async_at and not args[async_at]
            call = CallArguments(group_state, operation, count, op, is_sync)
            thread.last = async_calls.record_call(recorder, call, caller, group, tensor.device)
        else:
            pending = recorder.called(group_state, operation, count, caller, tag)
            if timeout_at and len(args) > timeout_at and args[timeout_at] > 0:
                thread.last = (pending[0], args[timeout_at])
        if cache and state.intercept is None and (caller or thread.serves_main):
            _cache_call(
                cache, recorder, group, CallArguments(group_state, operation, count, op, False), tag, caller
            )
        return group_state

    def kernel(keys: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        recorder = state.recorder
        if recorder is None:
            return redispatch(keys & below, *args, **kwargs)
        thread, caller = recorder.local.state, _getframe().f_back
        if state.intercept is not None:
            if not thread.intercepted:
                return state.intercept(op, operator, functools.partial(resume, keys, caller, kwargs), args)
            caller = thread.intercepted.pop()
        try:
            group_state = record(recorder, thread, args, caller)
        except Exception as error:
            recorder.give_up(error)
            group_state = None
        pending = thread.last
        if group_state is None or pending is None:
            return redispatch(keys & below, *args, **kwargs)
        if group_state.queues:
            make = functools.partial(redispatch, keys & below, *args, **kwargs)
            return async_calls.make_call(recorder, group_state, pending, args[data], make)
        if blocks:
            recorder.waiting(pending)
        try:
            result = redispatch(keys & below, *args, **kwargs)
        except BaseException:
            recorder.rejected(pending, None if is_p2p else group_state)
            raise
        recorder.note(RETURNED if blocks else ACCEPTED, 0, pending[0])
        if thread.blocking:
            recorder.waiting(pending)
        elif _is_ddps(op, caller):
            waits.at_end_of_backward(recorder, pending)
        return result

    def resume(keys: Any, caller: FrameType | None, kwargs: dict[str, Any], *args: Any) -> Any:
        """Make a call that the faults have let through."""
        __tracebackhide__ = True
        if state.recorder:
            state.recorder.thread.intercepted.append(caller)
        return kernel(keys, *args, **kwargs)

    hide_from_dynamo(record, kernel, resume, callees=True)
    return kernel


def _cache_call(
    cache: native.CallCache,
    recorder: Recorder,
    group: Any,
    call: CallArguments,
    tag: int | None,
    caller: FrameType | None,
) -> None:
    """Let the cache record this call from now on, if its records would always be the same."""
    group_state, operation, count, op, _ = call
    pending, site = recorder.thread.last, recorder.steady_site(caller)
    queued = pending if type(pending) is async_calls.QueuedCall else None
    if not pending or not site or (queued and (queued.first or queued.has_blocking_wait or op == "barrier")):
        return
    is_ddps = not queued and _is_ddps(op, caller)
    is_sync = queued is not None and queued.is_sync
    cache.remember(
        group, group_state, pending, operation, site, tag, count != UNKNOWN, bool(queued), is_sync, is_ddps
    )


def _is_ddps(op: str, caller: FrameType | None) -> bool:
    """Whether C++ makes the call in a backward pass, as DDP's reducer does."""
    return op == "all_reduce" and (caller is None or caller.f_code.co_name == _BACKWARD)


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
    except AttributeError:  # older releases do not show it; this may go with the last of them
        return None


def define(
    recorder: Recorder,
    group_state: GroupState,
    op: str,
    dtype: Any,
    reduce_op: Any,
    peer: Any,
    is_batched: bool,
) -> int:
    members = group_state.group.members
    return recorder.operation(
        group_state,
        op,
        str(dtype).removeprefix("torch.") if dtype else "",
        dtype.itemsize if dtype else 0,
        "" if reduce_op is None else dict(enumerate(_REDUCE_OPS)).get(reduce_op, str(reduce_op)),
        members[peer] if peer is not None and 0 <= peer < len(members) else UNKNOWN,
        is_batched,
    )
