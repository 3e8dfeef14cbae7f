"""A call that was skipped because an `except` caught something before it."""

from __future__ import annotations

from hangproof import frameworks
from hangproof.judge.blame.rank_set import Blame, RankSet
from hangproof.model.frames import Frame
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
    return None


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
