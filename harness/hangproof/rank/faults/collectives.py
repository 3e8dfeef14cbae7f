"""Skip, repeat or corrupt a collective, at the dispatcher, so that DDP's own are reached too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import Work, _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves, tree_map_only

from hangproof.rank import kernels
from hangproof.rank import recorder as recording
from hangproof.rank.faults import traps

_IN_PLACE = ("all_reduce", "reduce", "send")
_ONLY_RESULTS = ("broadcast", "recv", "scatter")  # what a receiver passes in is overwritten
_unawaited: list[object] = []  # dropping a message's Work would cancel it


def install() -> None:
    kernels.intercept = _intercept


def _intercept(op: str, operator: Any, call: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    __tracebackhide__ = True
    for trap in traps.reach(f"op={op}"):
        kind = trap.fault.kind
        if kind == "corrupt" and not _data(op, args):
            continue
        traps.spring(trap)
        if kind == "skip":
            if recording.active:
                recording.active.thread.last = None
            return _finished(operator, args)
        if kind == "duplicate":
            _unawaited.append(call(*tree_map_only(torch.Tensor, torch.clone, args)))
        elif op in _ONLY_RESULTS:
            result = call(*args)
            if work := Work.unbox(result[-1] if isinstance(result, tuple) else result):  # NCCL may give none
                work.wait()
            _flip_a_bit(_data(op, args)[0])
            return result
        else:
            _flip_a_bit(_data(op, args)[0])
    return call(*args)


def _data(op: str, args: tuple[Any, ...]) -> list[torch.Tensor]:
    given = [] if "barrier" in op else tree_leaves(args[0 if op in _IN_PLACE + _ONLY_RESULTS else 1])
    return [tensor for tensor in given if isinstance(tensor, torch.Tensor) and tensor.numel()]


def _flip_a_bit(tensor: torch.Tensor) -> None:
    """A high one, of the first element, so that no rounding hides it."""
    with torch.no_grad():
        first = tensor.detach()[(0,) * tensor.dim()].reshape(1)
        first.view(torch.uint8)[-1] ^= 1 if tensor.dtype == torch.bool else 0x20


def _finished(operator: Any, args: tuple[Any, ...]) -> Any:
    future: torch.futures.Future[Any] = torch.futures.Future()
    future.set_result(tree_leaves(args[0]))
    work = _create_work_from_future(future).boxed()
    return (args[0], work) if len(operator._schema.returns) == 2 else work
