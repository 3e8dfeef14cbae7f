"""Look out of generic helpers, such as `reduce_mean` or `synchronize`, to the line that uses them."""

from __future__ import annotations

from hangproof.judge.blame.rank_set import RankSet
from hangproof.model.frames import Frame, Stack
from hangproof.model.history import History
from hangproof.model.operations import is_named_like_a_collective

# Frames that only hand a call on, from one function of the user's to another.
_TRANSPARENT = (
    "contextlib.py",
    "functools.py",
    "torch/nn/modules/module.py",
    "torch/nn/modules/container.py",
)
_ENTRY_FRAMES = 3  # of a library, among which is the function that the user called. The rest are decorators


def line_of(these: RankSet, outermost: int = 0) -> Frame | None:
    """The line of their call that a colleague would point at: in the frame at depth `outermost`, or further in."""
    history, call, stack = these.history, these.call, these.stack
    assert call is not None
    users = [depth for depth, frame in enumerate(stack) if not frame.library]
    if call.site.origin or not users:
        return call.site.user_frame
    depth = users[-1]
    below = stack[depth + 1 : depth + 1 + _ENTRY_FRAMES]
    if below and not any(is_named_like_a_collective(frame.function) for frame in below):
        return stack[depth]  # such as `loss.backward()`, which says more than its caller
    while (caller := _caller_of(stack, depth)) is not None:
        function = history.sources.function(stack[depth])
        is_shared = function.is_short and _has_several_callers(history, stack[depth])
        # A helper that holds the deciding condition is still a helper, if other lines use it too.
        is_helper = function.runs_callers_code or (
            (is_shared and (outermost or function.only_passes_on))
            or (function.only_passes_on and caller >= outermost)
        )
        if not is_helper or _is_decorated_by(history, stack, caller, outermost):
            break
        depth = caller
    return stack[depth]


def _caller_of(stack: Stack, depth: int) -> int | None:
    """The depth of the user's frame that called this one, unless a framework did."""
    for caller in reversed(range(depth)):
        if not stack[caller].library:
            return caller
        if not stack[caller].file.endswith(_TRANSPARENT):
            break
    return None


def _is_decorated_by(history: History, stack: Stack, caller: int, deciding: int) -> bool:
    """Whether the caller is a wrapper that decides if the function runs. Its own line says nothing."""
    return caller == deciding and history.sources.function(stack[caller]).runs_callers_code


def _has_several_callers(history: History, frame: Frame) -> bool:
    calls = (call for rank in history.ranks for call in history.specimens_of(rank))
    stacks = {call.site.identity: call.site.stack for call in calls}
    callers = {
        stack[caller]
        for stack in stacks.values()
        for depth, each in enumerate(stack)
        if (each.file, each.function) == (frame.file, frame.function)
        and (caller := _caller_of(stack, depth)) is not None
    }
    return len(callers) > 1
