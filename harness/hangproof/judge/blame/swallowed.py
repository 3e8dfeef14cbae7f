"""A call that was skipped because an `except` caught something before it, or repeated as one did after it."""

from __future__ import annotations

from hangproof import frameworks
from hangproof.judge.blame.rank_set import Blame, RankSet
from hangproof.model.frames import Frame, user_frames
from hangproof.model.operations import Raised
from hangproof.model.verdict import Cause

_SKIPS = (Cause.SKIPPED_COLLECTIVE, Cause.EXTRA_COLLECTIVE, Cause.UNEVEN_STEPS)


def reassign(found: Blame) -> Blame | None:
    """The blame, moved to the exception, if one set caught more of them on the way to the other's call."""
    if found.cause == Cause.DIFFERENT_COLLECTIVES:
        orders = [(found.callers, found.others), (found.others, found.callers)]
    else:
        orders = [(found.callers, found.others)] if found.cause in _SKIPS else []
    for callers, others in orders:
        own, theirs = _caught_before(callers, callers), _caught_before(others, callers)
        if len(theirs) > len(own):
            alike = [
                rank
                for rank in others.ranks
                if len(_caught_before(RankSet(others.history, (rank,), rank, None), callers)) > len(own)
            ]
            return Blame(Cause.HIDDEN_EXCEPTION, tuple(alike), callers, others, theirs[len(own)])
    return _retried(found.callers, found.others) or _retried(found.others, found.callers)


def _retried(callers: RankSet, others: RankSet) -> Blame | None:
    """The blame, if the callers have tried the block around their call more often than the others."""
    history = callers.history
    if callers.call is None or not callers.has_made(callers.call):
        return None
    attempts = [
        (frame, block)
        for frame in user_frames(callers.stack)
        for block in history.sources.blocks(frame)
        if block.is_retried
    ]

    def repeats_the_call(catcher: Frame) -> bool:
        return any(
            catcher._replace(line=frame.line) == frame and frame.line <= catcher.line <= block.last
            for frame, block in attempts
        )

    def caught(rank: int) -> list[Raised]:
        own = (raised for raised in history.ranks[rank].caught if not frameworks.is_symptom(raised))
        return [raised for raised in own if raised.stack and repeats_the_call(raised.stack[0])]

    usual = len(caught(others.rank))
    if len(more := caught(callers.rank)) <= usual:
        return None
    alike = tuple(rank for rank in callers.ranks if len(caught(rank)) > usual)
    return Blame(Cause.HIDDEN_EXCEPTION, alike, callers, others, more[usual], is_a_retry=True)


def tries_around(callers: RankSet) -> list[Frame]:
    """The user's `try` statements that can make a rank miss this call, innermost first."""
    return [
        frame._replace(line=block.header)
        for frame in reversed(callers.stack)
        if not frame.library
        for block in reversed(callers.history.sources.blocks(frame))
        if block.catches
    ]


def _caught_before(these: RankSet, callers: RankSet) -> list[Raised]:
    """The exceptions that these ranks caught, and that would make them miss the callers' call."""
    tries, sources = set(tries_around(callers)), these.history.sources

    def skips_the_call(raised: Raised) -> bool:
        catcher = raised.stack[0]
        reached = [frame.line for frame in callers.stack if frame._replace(line=catcher.line) == catcher]
        caught_by = [
            catcher._replace(line=block.header) for block in sources.blocks(catcher) if block.catches
        ]
        return not tries.isdisjoint(caught_by) and catcher.line <= max(reached, default=0)

    caught = these.history.ranks[these.rank].caught
    return [
        raised
        for raised in caught
        if raised.stack and not frameworks.is_symptom(raised) and skips_the_call(raised)
    ]
