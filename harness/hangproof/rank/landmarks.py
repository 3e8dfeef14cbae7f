"""Points of a training loop. They tell "rank 1 skipped a backward" from "rank 0 did one more"."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._C._distributed_c10d import Reducer
from torch.optim.optimizer import register_optimizer_step_post_hook

from hangproof.ledger import records
from hangproof.rank import recorder as recording
from hangproof.rank.patching import wrap


def install() -> None:
    wrap(Reducer, "prepare_for_forward", _forward)  # only for passes whose gradients will be reduced
    register_optimizer_step_post_hook(_stepped)


def _forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if recording.active:
        recording.active.note(records.FORWARD)
    return original(*args, **kwargs)


def _stepped(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_compiling() and (recorder := recording.active):
        recorder.steps += 1
        recorder.note(records.STEP, count=recorder.steps)
