"""The points of a plain torch job: forward, backward, losses, steps, batches and checkpoints."""

from __future__ import annotations

import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from hangproof.faults.parts import RepeatsSample
from hangproof.frameworks.pytorch import batch_faults
from hangproof.rank.faults import checkpoints, points, samples
from hangproof.rank.patching import hide_from_dynamo, when_imported, wrap

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks
_LOSSES = (
    "mse_loss l1_loss smooth_l1_loss huber_loss cross_entropy nll_loss kl_div ctc_loss "
    "binary_cross_entropy binary_cross_entropy_with_logits"
).split()
_inside = threading.local()  # `pass_`: whether this thread is in a forward or a backward pass


def install() -> None:
    wrap(torch.nn.Module, "__call__", _forward)
    wrap(torch.autograd, "backward", _backward)
    batch_faults.install()
    for name in _LOSSES:
        wrap(torch.nn.functional, name, _loss)
    register_optimizer_step_pre_hook(_step)
    hide_from_dynamo(_is_a_model, samples.repeat_row, callees=True)
    wrap(torch, "save", checkpoints.saves_to_file)
    when_imported("torch.distributed.checkpoint.filesystem", _patch_distributed_checkpoint)


def _patch_distributed_checkpoint(module: ModuleType) -> None:
    wrap(module.FileSystemWriter, "write_data", checkpoints.one_checkpoint)
    wrap(module, "_write_item", checkpoints.writes_a_part)


def _forward(original: Callable[..., Any], module: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling() or getattr(_inside, "pass_", False) or not _is_a_model(module):
        return original(module, *args, **kwargs)
    due = points.reach("forward")
    for armed in (armed for armed in due if isinstance(armed.effect, RepeatsSample)):
        if changed := samples.repeat_row(
            {"args": dict(enumerate(args)), "kwargs": kwargs}, armed.fault.options.sample
        ):
            points.trigger(armed)
            args, kwargs = tuple(changed["args"].values()), changed["kwargs"]
    _inside.pass_ = True
    try:
        result = original(module, *args, **kwargs)
    finally:
        _inside.pass_ = False
    return points.with_changed_values(result, due)


def _is_a_model(module: Any) -> bool:
    """Whether it has parameters, and is no wrapper: a real fault strikes inside DDP and `training_step`."""
    runs_a_step = "forward" in vars(module) and hasattr(type(module), "training_step")
    is_wrapper = runs_a_step or isinstance(module, torch.nn.parallel.DistributedDataParallel)
    return not is_wrapper and next(module.parameters(), None) is not None


def _backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if getattr(_inside, "pass_", False):
        return original(*args, **kwargs)
    points.reach("backward")
    _inside.pass_ = True  # activation checkpointing runs forward again
    try:
        return original(*args, **kwargs)
    finally:
        _inside.pass_ = False


def _loss(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():
        return original(*args, **kwargs)
    due = points.reach(f"metric={original.__name__}")
    return points.with_changed_values(original(*args, **kwargs), due)


def _step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling():
        points.reach("step")
