"""Hand collectives to the faults that act on them. This is at the dispatcher, so DDP's own are reached too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import Work, _create_work_from_future  # type: ignore[attr-defined]
from torch.utils._pytree import tree_leaves, tree_map_only

from hangproof.faults.parts import OnCollective
from hangproof.rank.faults import points
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks
_IN_PLACE = ("all_reduce", "reduce", "send")
_ONLY_RESULTS = ("broadcast", "recv", "scatter")  # what a receiver passes in is overwritten


def install() -> None:
    state.intercept = _intercept


def _intercept(op: str, operator: Any, make: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    for armed in points.reach(f"op={op}"):
        effect, call = points.effect_of(armed, OnCollective), _Collective(op, operator, make, args)
        if effect.needs_data and not call.tensors:
            continue
        points.trigger(armed)
        effect.act(call)
        if call.is_over:
            return call.result
    return make(*args)


class _Collective:
    """The `Collective` that effects get."""

    def __init__(self, op: str, operator: Any, make: Callable[..., Any], args: tuple[Any, ...]) -> None:
        self._op, self._operator, self._make, self._args = op, operator, make, args
        self.is_over = False
        self.result: Any = None

    @property
    def tensors(self) -> list[torch.Tensor]:
        if "barrier" in self._op:
            return []
        given = tree_leaves(self._args[0 if self._op in _IN_PLACE + _ONLY_RESULTS else 1])
        return [tensor for tensor in given if isinstance(tensor, torch.Tensor) and tensor.numel()]

    def skip(self) -> None:
        if state.recorder:
            state.recorder.thread.last = None
        future: torch.futures.Future[Any] = torch.futures.Future()
        future.set_result(tree_leaves(self._args[0]))
        work = _create_work_from_future(future).boxed()
        self.result = (self._args[0], work) if len(self._operator._schema.returns) == 2 else work
        self.is_over = True

    def make_on_copies(self) -> None:
        assert state.faults
        state.faults.unawaited.append(self._make(*tree_map_only(torch.Tensor, torch.clone, self._args)))

    def flip_a_bit(self) -> None:
        """Flip a high bit of the first element, so that no rounding hides it."""
        if self._op in _ONLY_RESULTS:
            result = self._make(*self._args)
            self.result, self.is_over = result, True
            if work := Work.unbox(result[-1] if isinstance(result, tuple) else result):  # NCCL may give none
                work.wait()
        tensor = self.tensors[0]
        with torch.no_grad():
            first = tensor.detach()[(0,) * tensor.dim()].reshape(1)
            first.view(torch.uint8)[-1] ^= 1 if tensor.dtype == torch.bool else 0x20
