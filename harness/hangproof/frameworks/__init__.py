"""What is known about particular frameworks. The judge asks these questions, and knows none by name.

Each has a folder: its patterns and advice in `__init__.py`, and what runs in the rank in `recording.py` and
`fault_points.py`. Nothing imports those two, or torch, until a rank asks for them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TYPE_CHECKING

from hangproof.frameworks import deepspeed, huggingface, lightning, pytorch
from hangproof.frameworks.parts import Hidden
from hangproof.frameworks.pytorch import is_lost_peer, is_shared_device, is_symptom, is_wrong_device
from hangproof.model.frames import Frame, Stack, last_user_index

if TYPE_CHECKING:  # a rank has no use for it
    from hangproof.model.history import CallSite

__all__ = ["FRAMEWORKS", "Hidden", "is_lost_peer", "is_shared_device", "is_symptom", "is_wrong_device"]

# Nearest to the user first.
FRAMEWORKS = (lightning.FRAMEWORK, huggingface.FRAMEWORK, deepspeed.FRAMEWORK, pytorch.FRAMEWORK)
_PATTERNS = [framework.patterns for framework in FRAMEWORKS]
COLLECTIVE_METHODS = frozenset(name for patterns in _PATTERNS for name in patterns.collective_methods)


def hidden_call(stack: Stack) -> Hidden | None:
    """The framework call, below the user's innermost frame, that hides this collective."""
    below = stack[last_user_index(stack) + 1 :]
    for hidden in (hidden for patterns in _PATTERNS for hidden in patterns.hidden):
        if _matches([hidden.pattern], below[-1:] if hidden.innermost else below):
            return hidden
    return None


def entry_point(stack: Stack, depth: int) -> Hidden | None:
    """The Trainer method that the user's frames at or below `depth` call."""
    below = [frame for frame in stack[depth:] if frame.library][:1]
    entries = (entry for patterns in _PATTERNS for entry in patterns.entry_points)
    return next((entry for entry in entries if _matches([entry.pattern], below)), None)


def own_doing(stack: Stack) -> str:
    """The name of a call that a framework made by itself, not at a line of the user's."""
    last_user = last_user_index(stack)
    entry, hidden = entry_point(stack, max(last_user, 0)), hidden_call(stack)
    if entry is None and last_user >= 0:
        return ""
    return hidden.name if hidden else entry.name if entry else ""


def runs_on_one_rank(frame: Frame) -> bool:
    """Whether the frame is that of a decorator such as `rank_zero_only`."""
    return any(_matches(patterns.one_rank_only, [frame]) for patterns in _PATTERNS)


def loops_over_steps(frame: Frame) -> bool:
    """Whether a loop in this frame may be one over batches or epochs."""
    return not frame.library or any(_matches(patterns.step_loops, [frame]) for patterns in _PATTERNS)


def stands_in(stack: Stack) -> bool:
    """Whether the call only shadows the calls of ranks that still have work, as under `DDP.join()`."""
    return any(_matches(patterns.stand_ins, stack) for patterns in _PATTERNS)


def reduces_gradients(stack: Stack) -> bool:
    """Whether the call is made during a backward pass."""
    return any(_matches(patterns.reductions, stack) for patterns in _PATTERNS)


def needs_same_label(stack: Stack) -> bool:
    """Whether paired calls must have one label. Metrics' names may differ, but FSDP's layers may not."""
    return any(_matches(patterns.same_labels, stack) for patterns in _PATTERNS)


def module_of(site: CallSite) -> str:
    """The name of the sharded module whose parameters the call gathers, if it does."""
    return site.label if any(_matches(patterns.module_gathers, site.stack) for patterns in _PATTERNS) else ""


def stops_training(flag: str) -> bool:
    return any(flag.partition(" ")[0] in patterns.stop_flags for patterns in _PATTERNS)


def fix_for(traceback: Stack) -> str:
    """Advice for an exception that one of a framework's own checks raised. Empty for any other."""
    checks = (check for patterns in _PATTERNS for check in patterns.checks)
    return next((check.fix for check in checks if _matches([check.pattern], traceback[-1:])), "")


def _matches(patterns: Iterable[str], frames: Iterable[Frame]) -> bool:
    return any(
        frame.library and re.search(pattern, f"{frame.file}:{frame.function}")
        for pattern in patterns
        for frame in frames
    )
