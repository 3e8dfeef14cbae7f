"""Tell how a rank was started from what it then did.

Ranks may reach one function by different ways, as when a parent starts `train(1)` in a child and calls `train(0)`.
"""

from __future__ import annotations

from hangproof.model.frames import Stack
from hangproof.model.history import History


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
