"""Under NCCL a host goes on after a collective, and stops at a later line. Look back from there, in the source."""

from __future__ import annotations

import re

from hangproof.model.frames import Frame, Stack, user_frames
from hangproof.model.source import Sources

_MOST_LINES = 30
# Calls that return once they are queued. Messages are left out, as their two ends always depend on the rank.
_QUEUES = re.compile(
    r"^[^#]*\.(all_reduce|all_gather|reduce_scatter|all_to_all|broadcast|reduce|gather|scatter|full_tensor)"
    r"(?!_object)\w*\("
)
_OF_TENSORS = re.compile(
    r"\b(torch|functools)\.(gather|scatter|reduce|broadcast_)|\.(gather|scatter\w*)\((-?\d|dim=)"
)
_DEFINITION = re.compile(r"\s*(async def|def|class) ")


def for_some_ranks(stack: Stack, sources: Sources) -> Frame | None:
    """The latest collective, up to the stack's own lines, that is under a condition on the rank."""
    frames = user_frames(stack)
    for depth, frame in reversed(list(enumerate(frames))):
        for line in range(frame.line, max(frame.line - _MOST_LINES, 0), -1):
            text, earlier = sources.text(frame.file, line) or "", frame._replace(line=line)
            if _DEFINITION.match(text):
                break
            is_a_collective = _QUEUES.search(text) and not _OF_TENSORS.search(text)
            if is_a_collective and any(
                _depends_on_the_rank(each, sources) for each in (*frames[:depth], earlier)
            ):
                return earlier
    return None


def _depends_on_the_rank(frame: Frame, sources: Sources) -> bool:
    return any(control.is_about_rank and control.exit != "raise" for control in sources.controls(frame))
