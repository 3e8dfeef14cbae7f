"""At a divergence: what is the cause, and which ranks left the common path?"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from hangproof.judge.blame import control_flow, unmatched_call
from hangproof.judge.blame.rank_set import Blame, RankSet, both
from hangproof.model.causes import Cause, DivergenceCause
from hangproof.model.frames import Stack
from hangproof.model.history import Call
from hangproof.model.source import Block


def assign(one: RankSet, other: RankSet) -> Blame:
    """Blame one of two sets of ranks that made different calls."""
    if bool(one.exception) != bool(other.exception):
        raised, rest = (one, other) if one.exception else (other, one)
        return Blame(Cause.HIDDEN_EXCEPTION, raised.ranks, raised, rest)
    if one.call and other.call and _share_a_group_between_threads(one.call, other.call):
        main, background = (one, other) if one.call.thread == 0 else (other, one)
        return Blame(Cause.SHARED_GROUP, both(one, other), main, background)
    callers = unmatched_call.find(one, other)
    if callers is None:
        return minority_or_both(Cause.DIFFERENT_COLLECTIVES, one, other)
    assert callers.call
    case = _Unmatched(callers.call, callers, other if callers is one else one)
    return next(filter(None, (rule(case) for rule in _EXTRA_OR_SKIPPED)), case.skipped)


def minority_or_both(cause: DivergenceCause, one: RankSet, other: RankSet) -> Blame:
    """The blame where neither call is the odd one."""
    fewer, more = sorted((one, other), key=lambda these: (len(these.ranks), these.rank))
    culprits = fewer.ranks if len(fewer.ranks) < len(more.ranks) else both(one, other)
    return Blame(cause, culprits, fewer, more)


def _share_a_group_between_threads(one: Call, other: Call) -> bool:
    return one.group == other.group and (one.thread == 0) != (other.thread == 0)


@dataclass(frozen=True)
class _Unmatched:
    """A call that `callers` made and `others` did not. Either it is extra, or the others skipped it."""

    call: Call
    callers: RankSet
    others: RankSet

    @property
    def extra(self) -> Blame:
        return Blame(Cause.EXTRA_COLLECTIVE, self.callers.ranks, self.callers, self.others)

    @property
    def skipped(self) -> Blame:
        return Blame(Cause.SKIPPED_COLLECTIVE, self.others.ranks, self.callers, self.others)

    @cached_property
    def others_made_it_before(self) -> bool:
        return self.others.has_made(self.call)

    @property
    def others_began_this_step(self) -> bool:
        return 0 < self.call.forwards <= self.others.forwards

    @property
    def common_path(self) -> Stack:
        """A stack that has not passed whatever led to the call."""
        return self.others.stack or self.callers.previous

    @cached_property
    def guard(self) -> tuple[int, Block] | None:
        """The user's condition around the call, with the depth of its frame."""
        stacks = (self.callers.stack, self.call.site.origin)
        guards = (control_flow.guard(self.callers.sources, stack, self.common_path) for stack in stacks)
        return next(filter(None, guards), None)


def _ran_out_of_steps(case: _Unmatched) -> Blame | None:
    """The call begins another step, and the others have left the loop."""
    callers, others, sources = case.callers, case.others, case.callers.sources
    if not case.others_made_it_before or case.others_began_this_step:
        return None
    if not case.call.forwards and not control_flow.starts_iteration(sources, callers.stack, callers.previous):
        return None
    in_next_epoch = others.call is not None and others.call.epoch > case.call.epoch
    if in_next_epoch or control_flow.leaves_loop(sources, callers.stack, others.stack, callers.previous):
        return replace(case.skipped, cause=Cause.UNEVEN_STEPS)
    return None


def _breaks_a_habit(case: _Unmatched) -> Blame | None:
    """Earlier steps show which call usually comes next."""
    if case.others.always_went_on_to(case.call) or (
        case.others_began_this_step and case.others_made_it_before
    ):
        return case.skipped
    return case.extra if case.callers.always_went_on_to(case.others.call) else None


def _new_call_in_a_hook(case: _Unmatched) -> Blame | None:
    """A hook of the user's made it, and its condition does not single out the ranks that missed it."""
    singles_out_others = case.guard is not None and case.guard[1].special is False
    in_hook = control_flow.is_hook(case.callers.stack, case.common_path)
    return case.extra if in_hook and not case.others_made_it_before and not singles_out_others else None


def _minority(case: _Unmatched) -> Blame | None:
    callers, others = len(case.callers.ranks), len(case.others.ranks)
    if callers == others:
        return None
    return case.extra if callers < others else case.skipped


def _made_before(case: _Unmatched) -> Blame | None:
    return case.skipped if case.others_made_it_before else None


def _parted_in_a_framework(case: _Unmatched) -> Blame | None:
    """No condition of the user's tells the sets apart, so both are blamed."""
    stack = case.callers.stack
    depth = control_flow.parting(stack, case.common_path).depth
    if case.guard is None and case.others.call and depth < len(stack) and stack[depth].library:
        return replace(case.extra, culprits=both(case.callers, case.others))
    return None


def _shape_of_the_condition(case: _Unmatched) -> Blame | None:
    """`==` singles out the ranks that pass it, and `!=` those that do not. An early exit skips the call."""
    if case.guard is None:
        return None
    depth, guard = case.guard
    if guard.special is not None:
        return case.extra if guard.special else case.skipped
    in_helper = depth > control_flow.parting(case.callers.stack, case.common_path).depth
    return case.extra if guard.kind == "branch" or in_helper else case.skipped


# The first that applies decides. If none does, the call was skipped.
_EXTRA_OR_SKIPPED = (
    _ran_out_of_steps,
    _breaks_a_habit,
    _new_call_in_a_hook,
    _minority,
    _made_before,
    _parted_in_a_framework,
    _shape_of_the_condition,
)
