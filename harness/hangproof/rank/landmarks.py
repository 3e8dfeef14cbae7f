"""Points of a training loop. They tell "rank 1 skipped a backward" from "rank 0 did one more"."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import Reducer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.data import DataLoader, DistributedSampler

from hangproof.ledger import records
from hangproof.model.frames import frame_at
from hangproof.rank import recorder as recording
from hangproof.rank.patching import wrap


def install() -> None:
    wrap(Reducer, "prepare_for_forward", _marks(records.FORWARD))  # only if its gradients will be reduced
    wrap(DataLoader, "__iter__", _marks(records.LOADER))
    wrap(DistributedSampler, "set_epoch", _epoch)
    register_optimizer_step_post_hook(_stepped)


def _marks(kind: int) -> Callable[..., Any]:
    def around(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if recording.active:
            recording.active.note(kind)
        return original(*args, **kwargs)

    return around


def _epoch(original: Callable[..., Any], sampler: Any, epoch: Any) -> Any:
    __tracebackhide__ = True
    by_user = not frame_at(sys._getframe(2).f_code.co_filename, 0, "").library  # frameworks have adapters
    if recording.active and by_user and type(epoch) is int and 0 <= epoch < 2**63:
        recording.active.note(records.EPOCH, count=epoch)
    return original(sampler, epoch)


def _stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and (recorder := recording.active):
        recorder.steps += 1
        recorder.note(records.STEP, count=recorder.steps)
