"""At a divergence: which call has no counterpart, and which ranks left the common path."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile

from hangproof import frameworks
from hangproof.judge import paths
from hangproof.model.frames import Stack
from hangproof.model.history import Call, History
from hangproof.model.operations import STORE_WAIT, UNKNOWN, Raised
from hangproof.model.verdict import Cause


@dataclass(frozen=True)
class Camp:
    """Ranks that did the same thing at a divergence."""

    history: History
    ranks: tuple[int, ...]
    rank: int  # the one that stands for them
    call: Call | None  # None if they left without another call
    detour: int | None = None  # calls that they made before the one that the other camp made here

    @property
    def stack(self) -> Stack:
        return self.call.site.stack if self.call else ()

    @property
    def forwards(self) -> int:
        return self.call.forwards if self.call else self.history.ranks[self.rank].forwards

    @cached_property
    def earlier(self) -> list[Call]:
        calls = takewhile(lambda call: call is not self.call, self.history.ranks[self.rank].calls)
        thread = self.call.thread if self.call else 0
        return [call for call in calls if call.thread == thread and call.op != STORE_WAIT]

    @property
    def previous(self) -> Stack:
        return self.earlier[-1].site.stack if self.earlier else ()

    @property
    def exception(self) -> Raised | None:
        raised = self.call.handling if self.call else None
        own = raised and raised.type != "GeneratorExit" and not frameworks.is_symptom(raised)
        return raised if own else None

    def has_made(self, call: Call) -> bool:
        return any(earlier.site.identity == call.site.identity for earlier in self.earlier)

    def always_went_on_to(self, call: Call | None) -> bool:
        """Whether, each earlier time that the ranks were here, that call came next."""
        sites = [earlier.site.identity for earlier in self.earlier]
        repeats = [0] * len(sites)
        for i in range(1, len(sites)):
            repeats[i] = repeats[i - 1] + 1 if sites[i] == sites[i - 1] else 0
        here = [i for i in range(len(sites) - 1) if sites[i] == sites[-1]]
        exactly = [i for i in here if repeats[i] == repeats[-1]]
        return call is not None and {sites[i + 1] for i in exactly or here} == {call.site.identity}


@dataclass(frozen=True)
class Blame:
    cause: Cause
    culprits: tuple[int, ...]
    callers: Camp  # the camp whose call has no counterpart, where that can be told
    others: Camp
    swallowed: Raised | None = None  # what the others caught, and so skipped the call


def assign(one: Camp, other: Camp) -> Blame:
    if bool(one.exception) != bool(other.exception):
        raised, rest = (one, other) if one.exception else (other, one)
        return Blame(Cause.HIDDEN_EXCEPTION, raised.ranks, raised, rest)
    if one.call and other.call and _share_a_group_between_threads(one.call, other.call):
        main, background = (one, other) if one.call.thread == 0 else (other, one)
        return Blame(Cause.SHARED_GROUP, _everyone(one, other), main, background)
    surplus = _surplus(one, other)
    if surplus is None:
        return even(Cause.DIFFERENT_COLLECTIVES, one, other)
    return _extra_or_skipped(surplus, other if surplus is one else one)


def even(cause: Cause, one: Camp, other: Camp) -> Blame:
    """Neither call is the odd one: blame the minority, or both."""
    fewer, more = sorted((one, other), key=lambda camp: (len(camp.ranks), camp.rank))
    return Blame(
        cause, fewer.ranks if len(fewer.ranks) < len(more.ranks) else _everyone(one, other), fewer, more
    )


def _everyone(one: Camp, other: Camp) -> tuple[int, ...]:
    return tuple(sorted({*one.ranks, *other.ranks}))


def _share_a_group_between_threads(one: Call, other: Call) -> bool:
    return one.group == other.group and (one.thread == 0) != (other.thread == 0)


def _surplus(one: Camp, other: Camp) -> Camp | None:
    """The camp at a call that the other passed over."""
    if one.call is None or other.call is None:
        return other if one.call is None else one
    sources = one.history.sources
    if paths.are_alternatives(sources, one.stack, other.stack):
        return None
    if (one.detour is None) != (other.detour is None):
        return other if one.detour is None else one
    if one.call.epoch != other.call.epoch:
        return one if one.call.epoch < other.call.epoch else other
    for camp, rest in ((one, other), (other, one)):
        if _came_round(camp, rest):
            return rest
        if camp.stack == camp.previous and _has_more_to_do(camp, rest):
            return camp
    first = paths.comes_first(sources, one.stack, other.stack, one.previous)
    if first is not None:
        return one if first else other
    for camp, rest in ((one, other), (other, one)):
        if paths.is_hook(camp.stack, rest.stack):
            return camp
    usual = [camp for camp in (one, other) if camp.always_went_on_to(camp.call)]
    return usual[0] if len(usual) == 1 else None


def _has_more_to_do(repeating: Camp, rest: Camp) -> bool:
    """A line that calls again may be one statement going on, as a backward pass does with each bucket."""
    guarded = paths.guard(rest.history.sources, rest.stack, repeating.stack)
    return (
        not guarded and repeating.always_went_on_to(repeating.call) and not rest.always_went_on_to(rest.call)
    )


def _came_round(inside: Camp, after: Camp) -> bool:
    """One camp is in a loop and the other after it. Has the first passed that call by, into the next epoch?"""
    sources, call, later = inside.history.sources, inside.call, after.call
    assert call is not None and later is not None
    if not (
        call.epoch == UNKNOWN
        and paths.leaves_loop(sources, inside.stack, after.stack, inside.previous)
        and paths.share_a_loop(sources, inside.stack, after.stack)
    ):
        return False
    if call.loaders or any(earlier.loaders for earlier in inside.earlier):
        return call.loaders > 0
    if not paths.guard(sources, after.stack, inside.stack):
        return False
    # Count the loop's calls between visits to the later line: a full pass is a whole number of them.
    passes = [0]
    for earlier in inside.earlier:
        passes[-1] += earlier.site.identity == call.site.identity
        passes += [0] if earlier.site.identity == later.site.identity and passes[-1] else []
    return len(passes) == 1 or passes[-1] % math.gcd(*passes[:-1]) == 0


def _extra_or_skipped(callers: Camp, others: Camp) -> Blame:
    call, sources = callers.call, callers.history.sources
    assert call is not None
    extra = Blame(Cause.EXTRA_COLLECTIVE, callers.ranks, callers, others)
    skipped = Blame(Cause.SKIPPED_COLLECTIVE, others.ranks, callers, others)
    habitual = others.has_made(call)
    if habitual and _ran_out_of_steps(callers, others):
        return replace(skipped, cause=Cause.UNEVEN_STEPS)
    if others.always_went_on_to(call) or (call.forwards and others.forwards >= call.forwards and habitual):
        return skipped
    if callers.always_went_on_to(others.call):
        return extra
    beside = others.stack or callers.previous
    guards = (paths.guard(sources, stack, beside) for stack in (callers.stack, call.site.origin))
    depth, guard = next(filter(None, guards), (0, None))
    in_hook = paths.is_hook(callers.stack, beside)
    if in_hook and not habitual and not (guard and guard.special is False):
        return extra
    if len(callers.ranks) != len(others.ranks):
        return extra if len(callers.ranks) < len(others.ranks) else skipped
    if habitual:
        return skipped
    if guard is None:
        parted = paths.parting(callers.stack, beside).depth
        in_framework = others.call and parted < len(callers.stack) and callers.stack[parted].library
        return replace(extra, culprits=_everyone(callers, others)) if in_framework else skipped
    if guard.special is not None:
        return extra if guard.special else skipped
    in_helper = depth > paths.parting(callers.stack, beside).depth
    return extra if guard.kind == "branch" or in_helper else skipped


def _ran_out_of_steps(callers: Camp, others: Camp) -> bool:
    call = callers.call
    assert call is not None
    if call.forwards and others.forwards >= call.forwards:
        return False  # they began this step too
    if not call.forwards and not paths.starts_iteration(
        callers.history.sources, callers.stack, callers.previous
    ):
        return False
    next_epoch = others.call is not None and others.call.epoch > call.epoch
    return next_epoch or paths.leaves_loop(
        callers.history.sources, callers.stack, others.stack, callers.previous
    )
