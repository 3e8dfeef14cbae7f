"""At a divergence: what is the cause, and which ranks left the common path?"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

from hangproof import frameworks
from hangproof.judge.blame import control_flow, flags, forks, launches, likely_fork, unmatched_call
from hangproof.judge.blame.rank_set import Blame, Fork, RankSet, both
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
    fork = forks.find(one, other)
    if fork and fork.has_two_calls:
        return _two_calls(one, other, fork)
    callers = (one if fork.caller == one.rank else other) if fork else unmatched_call.find(one, other)
    if callers is None:
        return _two_calls(one, other, likely_fork.between_calls(one, other))
    assert callers.call
    others = other if callers is one else one
    case = _Unmatched(callers.call, callers, others, fork or likely_fork.around_call(callers, others))
    return next(filter(None, (rule(case) for rule in _EXTRA_OR_SKIPPED)), case.skipped)


def _two_calls(one: RankSet, other: RankSet, fork: Fork | None) -> Blame:
    found = replace(minority_or_both(Cause.DIFFERENT_COLLECTIVES, one, other), fork=fork)
    changed = fork and _took_a_new_way(fork, *((one, other) if fork.caller == one.rank else (other, one)))
    return replace(found, culprits=changed.ranks) if changed else found


def _took_a_new_way(fork: Fork, callers: RankSet, others: RankSet) -> RankSet | None:
    """The set that went a new way, if until then both had only ever gone the other."""
    for these, rest, turn in ((callers, others, fork.own), (others, callers, fork.theirs)):
        if turn and turn.way.kind == "branch" and these.path.first_on(turn.way) == turn:
            usual, theirs = these.path.first_on(turn.way.opposite), rest.path.first_on(turn.way)
            if usual and usual.number < turn.number and not theirs:
                return these
    return None


def minority_or_both(cause: DivergenceCause, one: RankSet, other: RankSet) -> Blame:
    """The blame where neither call is the odd one."""
    fewer, more = sorted((one, other), key=lambda these: (len(these.ranks), these.rank))
    culprits = fewer.ranks if len(fewer.ranks) < len(more.ranks) else both(one, other)
    return Blame(cause, culprits, fewer, more)


def _share_a_group_between_threads(one: Call, other: Call) -> bool:
    return one.group == other.group and launches.are_on_different_threads(one, other)


@dataclass(frozen=True)
class _Unmatched:
    """A call that `callers` made and `others` did not. Either it is extra, or the others skipped it."""

    call: Call
    callers: RankSet
    others: RankSet
    fork: Fork | None

    @property
    def extra(self) -> Blame:
        return Blame(Cause.EXTRA_COLLECTIVE, self.callers.ranks, self.callers, self.others, fork=self.fork)

    @property
    def skipped(self) -> Blame:
        return Blame(Cause.SKIPPED_COLLECTIVE, self.others.ranks, self.callers, self.others, fork=self.fork)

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


def _set_a_flag(case: _Unmatched) -> Blame | None:
    """Only the callers have asked their framework for something, such as a checkpoint."""
    found = flags.only_in(case.callers, case.others)
    return case.extra if found and not (case.fork and case.fork.is_observed) else None


def _has_an_extra_key(case: _Unmatched) -> Blame | None:
    """The loop is over a dictionary, and the callers' has a key that the others' has never had."""
    fork = case.fork
    if not (fork and fork.own and fork.theirs and fork.control.kind != "branch"):
        return None
    earlier = [t for t in case.others.path.between(0, None) if t.way.line == fork.own.way.line]
    for name, value in fork.own.values.items():
        if isinstance(value, dict) and "keys" in value and value != fork.theirs.values.get(name, value):
            had_them = any(turn.values.get(name) == value for turn in earlier)
            return case.skipped if had_them else _minority(case) or case.extra
    return None


def _ran_out_of_steps(case: _Unmatched) -> Blame | None:
    """The call begins another step, and the others have left the loop."""
    callers, others, sources = case.callers, case.others, case.callers.sources
    if case.fork and case.fork.is_observed:
        control = case.fork.control
        has_left = control.ends_a_loop and (control.kind != "branch" or case.others_made_it_before)
        return replace(case.skipped, cause=Cause.UNEVEN_STEPS) if has_left else None
    if not case.others_made_it_before or case.others_began_this_step:
        return None
    if not case.call.forwards and not control_flow.starts_iteration(sources, callers.stack, callers.previous):
        return None
    in_next_epoch = others.call is not None and others.call.epoch > case.call.epoch
    if in_next_epoch or control_flow.leaves_loop(sources, callers.stack, others.stack, callers.previous):
        return replace(case.skipped, cause=Cause.UNEVEN_STEPS, fork=likely_fork.end_of_loop(callers, others))
    return None


def _went_a_new_way(case: _Unmatched) -> Blame | None:
    """Until now, all ranks had gone one way at that condition."""
    changed = case.fork and _took_a_new_way(case.fork, case.callers, case.others)
    return None if not changed else case.extra if changed is case.callers else case.skipped


def _breaks_a_habit(case: _Unmatched) -> Blame | None:
    """Earlier steps show which call usually comes next."""
    if case.others.always_went_on_to(case.call) or (
        case.others_began_this_step and case.others_made_it_before
    ):
        return case.skipped
    return case.extra if case.callers.always_went_on_to(case.others.call) else None


def _new_call_in_a_hook(case: _Unmatched) -> Blame | None:
    """A hook of the user's made it, while the others stayed in the framework."""
    in_hook = control_flow.is_hook(case.callers.stack, case.common_path)
    return case.extra if in_hook and not case.others_made_it_before else None


def _minority(case: _Unmatched) -> Blame | None:
    callers, others = len(case.callers.ranks), len(case.others.ranks)
    if callers == others:
        return None
    return case.extra if callers < others else case.skipped


def _sharded_module(case: _Unmatched) -> Blame | None:
    """Every rank has to run such a module, whatever its data."""
    is_about_rank = case.fork is not None and case.fork.is_about_rank(case.others.rank)
    return case.skipped if frameworks.module_of(case.call.site) and not is_about_rank else None


def _made_before(case: _Unmatched) -> Blame | None:
    return case.skipped if case.others_made_it_before else None


def _parted_in_a_framework(case: _Unmatched) -> Blame | None:
    """No condition of the user's tells the sets apart, so both are blamed."""
    stack = case.callers.stack
    depth = control_flow.parting(stack, case.common_path).depth
    if case.guard is None and case.others.call and depth < len(stack) and stack[depth].library:
        return replace(case.extra, culprits=both(case.callers, case.others))
    return None


def _first_time_under_a_condition(case: _Unmatched) -> Blame | None:
    """No rank has made the call before, so it is extra; unless the others jumped out of the job, or by their data."""
    has_left = case.others.call is None
    if case.others.call and case.others.call.site.identity == case.call.site.identity:
        return case.skipped  # they have made it in the loop's next pass
    if fork := case.fork:
        has_jumped = fork.control.exit and (has_left or not fork.is_about_rank(case.others.rank))
        return case.skipped if has_jumped else case.extra
    if case.guard is None:
        return None
    depth, guard = case.guard
    in_helper = depth > control_flow.parting(case.callers.stack, case.common_path).depth
    return (
        case.extra
        if guard.kind == "branch" or (in_helper and not guard.catches and not has_left)
        else case.skipped
    )


# The first that applies decides. If none does, the call was skipped.
_EXTRA_OR_SKIPPED = (
    _set_a_flag,
    _has_an_extra_key,
    _ran_out_of_steps,
    _went_a_new_way,
    _breaks_a_habit,
    _new_call_in_a_hook,
    _minority,
    _sharded_module,
    _made_before,
    _parted_in_a_framework,
    _first_time_under_a_condition,
)
