"""The points of a training step, and the faults that act on its data."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_map
from torch.utils.data.dataloader import _BaseDataLoaderIter

from hangproof.rank.faults import traps
from hangproof.rank.patching import hide_from_dynamo, wrap

_LOSSES = (
    "mse_loss l1_loss smooth_l1_loss huber_loss cross_entropy nll_loss kl_div ctc_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits"
).split()
_inside = threading.local()


def install() -> None:
    wrap(torch.nn.Module, "__call__", _forward)
    wrap(torch.autograd, "backward", _backward)
    wrap(_BaseDataLoaderIter, "__next__", _batch)
    for name in _LOSSES:
        wrap(torch.nn.functional, name, _loss)
    register_optimizer_step_pre_hook(_step)
    hide_from_dynamo(_is_a_model, disturbed, _changed, _is_number, callees=True)


def disturbed(value: Any, due: list[traps.Trap]) -> Any:
    """The value with NaN or a skew in each of its floats. Its graph is kept."""
    for trap in due:
        found: list[object] = []
        changed = tree_map(functools.partial(_changed, trap, found), value)
        if found:
            traps.spring(trap)
            value = changed
    return value


def _changed(trap: traps.Trap, found: list[object], value: Any) -> Any:
    if not _is_number(value):
        return value
    found.append(True)
    if trap.fault.kind == "nan":
        return value * math.nan
    size = value.detach().abs().clamp(min=1) if isinstance(value, torch.Tensor) else max(abs(value), 1)
    return value + trap.fault.options.by * size


def _is_number(value: object) -> bool:
    return value.is_floating_point() if isinstance(value, torch.Tensor) else isinstance(value, float)


def _forward(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if torch.compiler.is_compiling() or getattr(_inside, "pass_", False) or not _is_a_model(module):
        return original(module, *args, **kwargs)
    due = traps.reach("forward")
    _inside.pass_ = True
    try:
        result = original(module, *args, **kwargs)
    finally:
        _inside.pass_ = False
    return disturbed(result, due)


def _is_a_model(module: Any) -> bool:
    """Not a loss or a metric, nor a wrapper: a real fault strikes inside DDP, and inside `training_step`."""
    runs_a_step = "forward" in vars(module) and hasattr(type(module), "training_step")
    is_wrapper = runs_a_step or isinstance(module, torch.nn.parallel.DistributedDataParallel)
    return not is_wrapper and next(module.parameters(), None) is not None


def _backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if getattr(_inside, "pass_", False):
        return original(*args, **kwargs)
    traps.reach("backward")
    _inside.pass_ = True  # activation checkpointing runs forward again
    try:
        return original(*args, **kwargs)
    finally:
        _inside.pass_ = False


def _loss(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if torch.compiler.is_compiling():
        return original(*args, **kwargs)
    due = traps.reach(f"metric={original.__name__}")
    return disturbed(original(*args, **kwargs), due)


def _step(optimizer: Any, args: Any, kwargs: Any) -> None:
    __tracebackhide__ = True
    if not torch.compiler.is_compiling():
        traps.reach("step")


def _batch(original: Callable[..., Any], batches: Any) -> Any:
    """A batch counts once it exists, so the end of the data is no point."""
    __tracebackhide__ = True
    if vars(batches).get("_hangproof_ended"):
        raise StopIteration
    batch = original(batches)
    for trap in traps.reach("batch"):
        traps.spring(trap)
        vars(batches)["_hangproof_ended"] = True
        raise StopIteration
    return batch
