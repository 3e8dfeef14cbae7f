"""Record the events of a training loop, and label FSDP2's collectives.

The events tell "rank 1 skipped a backward" from "rank 0 did one more".
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch._C._distributed_c10d import Reducer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler

from hangproof.frameworks.pytorch import replicas
from hangproof.ledger import records
from hangproof.model.frames import frame_at
from hangproof.rank.patching import hide_from_dynamo, when_imported, wrap
from hangproof.rank.record.labels import attributed
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks

_NESTED_STEP_FRAMES = 8


def install() -> None:
    hide_from_dynamo(_recording, _epoch, _stepped, callees=True)
    wrap(Reducer, "prepare_for_forward", _recording(records.FORWARD))  # only if its gradients will be reduced
    wrap(DataLoader, "__iter__", _recording(records.LOADER))
    wrap(DistributedSampler, "set_epoch", _epoch)
    register_optimizer_step_post_hook(_stepped)
    replicas.install()
    when_fsdp2_imports("_fsdp_param_group", _patch_fsdp)


def when_fsdp2_imports(module: str, action: Callable[[ModuleType], None]) -> None:
    for package in ("fsdp._fully_shard", "_composable.fsdp"):  # the second before torch 2.6
        when_imported(f"torch.distributed.{package}.{module}", action)


def _recording(kind: int) -> Callable[..., Any]:
    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if state.recorder:
            state.recorder.note(kind)
        return original(*args, **kwargs)

    return around


def _epoch(original: Callable[..., Any], sampler: Any, epoch: Any) -> Any:
    by_user = not frame_at(sys._getframe(2).f_code.co_filename, 0, "").library  # Trainers record their own
    if state.recorder and by_user and type(epoch) is int and 0 <= epoch < 2**63:
        state.recorder.note(records.EPOCH, count=epoch)
    return original(sampler, epoch)


def _stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and (recorder := state.recorder) and not is_inside_a_step():
        recorder.steps += 1
        recorder.note(records.STEP, count=recorder.steps)
        if recorder.models.by_owner:
            replicas.after_step(optimizer)


def is_inside_a_step() -> bool:
    """Whether another optimizer is stepping this one, as ZeroRedundancyOptimizer does, or a subclass its base."""
    wrapper = sys._getframe(2)  # torch's, around every `step`
    frame = wrapper.f_back
    for _ in range(_NESTED_STEP_FRAMES):
        if frame is None or frame.f_code is wrapper.f_code:
            return frame is not None
        frame = frame.f_back
    return False


def _patch_fsdp(module: ModuleType) -> None:
    for name in ("unshard", "post_backward"):
        wrap(getattr(module, "FSDPParamGroup", None), name, _labelled_with_module)


def _labelled_with_module(original: Callable[..., Any], group: Any, *args: Any, **kwargs: Any) -> Any:
    """FSDP2 gathers every layer from one line of torch, so only a label tells its calls apart."""
    if torch.compiler.is_compiling():
        return original(group, *args, **kwargs)
    with attributed(str(getattr(group, "_module_fqn", None) or "")):
        return original(group, *args, **kwargs)
