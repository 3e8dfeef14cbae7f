"""Tell how a rank was started from what it then did.

Ranks may reach one function by different ways, as when a parent starts `train(1)` in a child and calls `train(0)`.
"""

from __future__ import annotations

from hangproof.model.frames import Stack
from hangproof.model.history import Call, History


def comparable_stacks(one: Call, other: Call) -> tuple[Stack, Stack]:
    """The stacks of two ranks' calls, such that one depth means the same in both."""
    if _begin_alike(one, other):
        return one.site.after_launch, other.site.after_launch
    return one.site.stack, other.site.stack


def are_on_different_threads(one: Call, other: Call) -> bool:
    """Whether only one is a background thread's. A rank that was started on a thread has its main line there."""
    return (one.thread == 0) != (other.thread == 0) and not _begin_alike(one, other)


def _begin_alike(one: Call, other: Call) -> bool:
    """Whether the stacks are in one function where their launches end."""
    a, b = one.site.after_launch, other.site.after_launch
    return bool(a and b) and (a[0].file, a[0].function) == (b[0].file, b[0].function)


def own_frames(history: History, rank: int) -> Stack:
    """The outer frames by which it came to the code that all ranks joined the job from. Empty if all came alike."""
    stacks = {id(log.joined_from): log.joined_from for log in history.ranks.values() if log.joined_from}
    shared = 0
    for frames in zip(*map(reversed, stacks.values()), strict=False):  # from the innermost
        if len({frame.identity for frame in frames}) > 1:
            break
        shared += 1
    own = history.ranks[rank].joined_from
    return own[: len(own) - shared]
