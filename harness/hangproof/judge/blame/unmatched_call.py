"""Two sets of ranks made different calls. Which of the calls did the other set pass over?"""

from __future__ import annotations

import math

from hangproof.judge.blame import control_flow
from hangproof.judge.blame.rank_set import RankSet
from hangproof.model.operations import UNKNOWN


def find(one: RankSet, other: RankSet) -> RankSet | None:
    """The set whose call is unmatched. None if neither call is more so than the other."""
    if one.call is None or other.call is None:
        return other if one.call is None else one
    if control_flow.are_alternatives(one.sources, one.stack, other.stack):
        return None
    return next(filter(None, (rule(one, other) for rule in _RULES)), None)


def _passed_by(one: RankSet, other: RankSet) -> RankSet | None:
    """One set did not wait for its call, and has made a later one together with the other."""
    return next((a for a, b in ((one, other), (other, one)) if a.has_gone_on_with(b.rank)), None)


def _catches_up_later(one: RankSet, other: RankSet) -> RankSet | None:
    """One set goes on to make the other's call, and not the other way round."""
    if (one.detour is None) == (other.detour is None):
        return None
    return other if one.detour is None else one


def _earlier_epoch(one: RankSet, other: RankSet) -> RankSet | None:
    assert one.call and other.call
    if one.call.epoch == other.call.epoch:
        return None
    return one if one.call.epoch < other.call.epoch else other


def _place_in_loop(one: RankSet, other: RankSet) -> RankSet | None:
    for these, rest in ((one, other), (other, one)):
        if _follows_a_restarted_loop(rest, these):
            return rest
        if _continues_its_statement(these, rest):
            return these
    return None


def _first_in_control_flow(one: RankSet, other: RankSet) -> RankSet | None:
    is_first = control_flow.comes_first(one.sources, one.stack, other.stack, one.previous)
    if is_first is None:
        return None
    return one if is_first else other


def _in_a_hook(one: RankSet, other: RankSet) -> RankSet | None:
    """One call comes from a hook of the user's, while the other set is in the framework's own code."""
    if control_flow.is_hook(one.stack, other.stack):
        return one
    return other if control_flow.is_hook(other.stack, one.stack) else None


def _came_next_on_earlier_steps(one: RankSet, other: RankSet) -> RankSet | None:
    usual = [these for these in (one, other) if these.always_went_on_to(these.call)]
    return usual[0] if len(usual) == 1 else None


_RULES = (
    _passed_by,
    _catches_up_later,
    _earlier_epoch,
    _place_in_loop,
    _first_in_control_flow,
    _in_a_hook,
    _came_next_on_earlier_steps,
)


def _follows_a_restarted_loop(one: RankSet, other: RankSet) -> bool:
    """Whether `one`'s call follows a loop, and `other` has passed it by, into the loop's next pass."""
    sources, later, call = one.sources, one.call, other.call
    assert call and later
    if not (
        call.epoch == UNKNOWN
        and control_flow.leaves_loop(sources, other.stack, one.stack, other.previous)
        and control_flow.share_a_loop(sources, other.stack, one.stack)
    ):
        return False
    if call.loaders or any(earlier.loaders for earlier in other.earlier):
        return call.loaders > 0
    if not control_flow.guard(sources, one.stack, other.stack):
        return False
    # Count the loop's calls between visits to the later line: a full pass is a whole number of them.
    passes = [0]
    for earlier in other.earlier:
        if earlier.site.identity == call.site.identity:
            passes[-1] += 1
        if earlier.site.identity == later.site.identity and passes[-1]:
            passes.append(0)
    return len(passes) == 1 or passes[-1] % math.gcd(*passes[:-1]) == 0


def _continues_its_statement(one: RankSet, other: RankSet) -> bool:
    """A line that calls again may be one statement going on, as a backward pass does with each bucket."""
    return (
        one.stack == one.previous
        and not control_flow.guard(one.sources, other.stack, one.stack)
        and one.always_went_on_to(one.call)
        and not other.always_went_on_to(other.call)
    )
