"""What is known about particular frameworks. The judge asks these questions, and knows none by name."""

from __future__ import annotations

import re
from collections.abc import Iterable

from hangproof.frameworks import huggingface, lightning, pytorch
from hangproof.frameworks.adapter import Hidden
from hangproof.frameworks.pytorch import is_lost_peer, is_shared_device, is_symptom
from hangproof.model.frames import Frame, Stack

__all__ = ["Hidden", "is_lost_peer", "is_shared_device", "is_symptom"]

_ADAPTERS = (lightning.ADAPTER, huggingface.ADAPTER, pytorch.ADAPTER)  # nearest to the user first


def hidden_call(stack: Stack) -> Hidden | None:
    """The framework call, below the user's innermost frame, that hides this collective."""
    below = stack[_last_user_frame(stack) + 1 :]
    for hidden in (hidden for adapter in _ADAPTERS for hidden in adapter.hidden):
        if _matches([hidden.pattern], below[-1:] if hidden.innermost else below):
            return hidden
    return None


def entry_point(stack: Stack, depth: int) -> Hidden | None:
    """The Trainer method that the user's frames at or below `depth` call."""
    below = [frame for frame in stack[depth:] if frame.library][:1]
    entries = (entry for adapter in _ADAPTERS for entry in adapter.entry_points)
    return next((entry for entry in entries if _matches([entry.pattern], below)), None)


def own_doing(stack: Stack) -> str:
    """The name of a call that a framework made by itself, not at a line of the user's."""
    last_user = _last_user_frame(stack)
    entry, hidden = entry_point(stack, max(last_user, 0)), hidden_call(stack)
    if entry is None and last_user >= 0:
        return ""
    return hidden.name if hidden else entry.name if entry else ""


def runs_on_one_rank(frame: Frame) -> bool:
    return any(_matches(adapter.one_rank_only, [frame]) for adapter in _ADAPTERS)


def loops_over_steps(frame: Frame) -> bool:
    """Whether a loop in this frame may be one over batches or epochs."""
    return not frame.library or any(_matches(adapter.step_loops, [frame]) for adapter in _ADAPTERS)


def stands_in(stack: Stack) -> bool:
    """Whether the call only shadows the calls of ranks that still have work, as under `DDP.join()`."""
    return any(_matches(adapter.stand_ins, stack) for adapter in _ADAPTERS)


def needs_same_label(stack: Stack) -> bool:
    """Ranks may name a metric as they like, but shards of two different layers never belong together."""
    return any(_matches(adapter.same_labels, stack) for adapter in _ADAPTERS)


def _last_user_frame(stack: Stack) -> int:
    return max((i for i, frame in enumerate(stack) if not frame.library), default=-1)


def _matches(patterns: Iterable[str], frames: Iterable[Frame]) -> bool:
    return any(
        frame.library and re.search(pattern, f"{frame.file}:{frame.function}")
        for pattern in patterns
        for frame in frames
    )
