"""Record the calls on a backend that was built by hand. They do not go through torch's dispatcher.

The compiled recorder has no part in this: these wrappers run with or without it.
"""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch._C._distributed_c10d import Backend, ReduceOp

from hangproof.ledger.records import ACCEPTED, RETURNED
from hangproof.model.operations import P2P_OPS, UNKNOWN
from hangproof.rank.patching import wrap
from hangproof.rank.record import async_calls, dispatcher, waits
from hangproof.rank.record.calls import DEFAULT_TIMEOUT_MS, CallArguments, GroupState, milliseconds
from hangproof.rank.record.recorder import Recorder
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_REDUCING = ("all_reduce", "reduce", "reduce_scatter")
_UNKNOWN_MEMBERS = "it could not tell who else is in a group that it built by hand"


class _Method(NamedTuple):
    name: str
    op: str
    data: int  # the argument whose size ranks must agree on


class _Arguments(NamedTuple):
    tensor: Any = None  # one of them
    elements: int = UNKNOWN
    reduce_op: int | None = None
    peer: int | None = None
    tag: int | None = None
    timeout_ms: int = 0
    is_sync: bool = False


def install(backend_class: type) -> None:
    for name, value in vars(Backend).items():
        if callable(value) and (kind := dispatcher.kind_of(name)):
            call = functools.partial(_call, _Method(name, *kind))
            _wrap_if_hand_built(backend_class, name, waits.remembering_work(call, waits.if_dropped(name)))
    _wrap_if_hand_built(backend_class, "_start_coalescing", waits.start_batch)
    _wrap_if_hand_built(backend_class, "_end_coalescing", waits.end_batch)
    for name in (
        "abort",
        "_shutdown",
    ):  # older releases have only the second; it may go with the last of them
        _wrap_if_hand_built(backend_class, name, _abort)


def state_of(recorder: Recorder, backend: Any) -> GroupState | None:
    """The state of a backend that is about to be used. None unless it was built by hand."""
    built = recorder.groups.hand_built.get(id(backend))
    if built is None or built.backend() is not backend:
        return None
    if built.is_in_doubt:  # its peers may count on calls that they will not find
        recorder.groups.hand_built[id(backend)] = built._replace(is_in_doubt=False)
        recorder.define("gap", reason=_UNKNOWN_MEMBERS)
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    built.state.set_timeout(milliseconds(timeout) or DEFAULT_TIMEOUT_MS)
    return built.state


def _wrap_if_hand_built(backend_class: type, name: str, around: Callable[..., Any]) -> None:
    def choose(original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
        if state.recorder and state_of(state.recorder, backend):
            return around(original, backend, *args, **kwargs)
        return original(backend, *args, **kwargs)

    wrap(backend_class, name, choose)


def _abort(original: Callable[..., Any], backend: Any) -> Any:
    if (recorder := state.recorder) and (group_state := state_of(recorder, backend)):
        recorder.aborted(group_state.group)
    return original(backend)


def _call(method: _Method, original: Callable[..., Any], backend: Any, *args: Any, **kwargs: Any) -> Any:
    make, recorder = functools.partial(original, backend, *args, **kwargs), state.recorder
    if recorder is None or recorder.thread.simulates:
        return make()
    group_state = recorder.groups.hand_built[id(backend)].state
    try:
        given = _read(method, args, kwargs)
        _record(recorder, group_state, backend, method.op, given)
    except Exception as error:
        recorder.give_up(error)
        return make()
    if (pending := recorder.thread.last) is None:  # it goes into a CUDA graph
        return make()
    if group_state.queues:
        return async_calls.make_call(recorder, group_state, pending, given.tensor, make)
    if blocks := method.op == "monitored_barrier":
        recorder.waiting(pending)
    try:
        work = make()
    except BaseException:
        recorder.rejected(pending, None if method.op in P2P_OPS else group_state)
        raise
    recorder.note(RETURNED if blocks else ACCEPTED, 0, pending[0])
    return work


def _record(recorder: Recorder, group_state: GroupState, backend: Any, op: str, given: _Arguments) -> None:
    """Record the call, and leave it in `thread.last`."""
    thread, caller, tensor = recorder.thread, sys._getframe(), given.tensor
    dtype = tensor.dtype if tensor is not None and given.elements else None
    is_batched = op in P2P_OPS and group_state.queues and thread.batch is not None
    key = (op, dtype, given.reduce_op, given.peer, is_batched)
    if key not in group_state.operations:
        group_state.operations[key] = dispatcher.define(recorder, group_state, *key)
    operation = group_state.operations[key]
    if group_state.queues:
        call = CallArguments(group_state, operation, given.elements, op, given.is_sync)
        device = torch.device("cuda") if tensor is None else tensor.device
        thread.last = async_calls.record_call(recorder, call, caller, backend, device)
    else:
        number, timeout_ms = recorder.called(group_state, operation, given.elements, caller, given.tag)
        thread.last = (number, given.timeout_ms or timeout_ms)


def _read(method: _Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Arguments:
    """Most methods take either an object of options, or plain values. What torch will refuse is passed over."""
    op, values = method.op, [*args, *kwargs.values()]
    options = next((value for value in values if type(value).__name__.endswith("Options")), None)
    # A root or a peer follows the tensors, and a tag follows that.
    numbers = [value for value in args[2 if op in ("gather", "scatter") else 1 :] if value is not options]
    tensors = list(_tensors(args[method.data])) if method.data < len(args) else []
    is_even = op != "all_to_all" or (
        len(args) > 3 and all(type(each) is list and not each for each in args[2:4])
    )
    timeout = next(
        (each for each in values if isinstance(each, timedelta)), getattr(options, "timeout", None)
    )
    given = _Arguments(
        tensor=tensors[-1] if tensors else None,
        elements=sum(tensor.numel() for tensor in tensors) if tensors and is_even else UNKNOWN,
        timeout_ms=milliseconds(timeout),
        is_sync=not getattr(options, "asyncOp", True),
    )
    if op in _REDUCING:
        named = (value for value in values if isinstance(value, (ReduceOp, ReduceOp.RedOpType)))
        given = given._replace(reduce_op=hash(next(named, getattr(options, "reduceOp", ReduceOp.SUM))))
    peers = [*numbers, *(kwargs[name] for name in ("root", "dstRank", "srcRank") if name in kwargs)]
    if op in _ROOTED:
        return given._replace(peer=_number(peers[0] if peers else getattr(options, "rootRank", 0)))
    if op in P2P_OPS:
        peer = _number(peers[0]) if peers and method.name != "recv_anysource" else None
        return given._replace(peer=peer, tag=_number(kwargs.get("tag", numbers[-1] if numbers else 0)))
    return given


def _number(value: Any) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        return UNKNOWN
    return number if abs(number) < 1 << 31 else UNKNOWN


def _tensors(value: object) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple)):
        for item in value:
            yield from _tensors(item)
