"""Say where the ranks parted, which way each went, and how the names in that condition differed."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from hangproof import frameworks
from hangproof.judge.blame import control_flow, flags, forks
from hangproof.judge.blame.rank_set import Blame, Fork, RankSet
from hangproof.model.causes import Cause
from hangproof.model.decisions import Decision, Side
from hangproof.model.frames import Frame, Stack
from hangproof.model.history import Call, History
from hangproof.model.paths import Turn, Value

_MOST_RANKS = 64  # whose values are looked up, in each set
_CALLS_BACK = 4  # within which a lead has to lie, for a call that is made for the first time


def of(blame: Blame) -> Decision | None:
    if blame.cause in (Cause.HIDDEN_EXCEPTION, Cause.SHARED_GROUP):
        return None
    if blame.fork and blame.fork.is_observed:
        return _at_fork(blame.fork, blame.callers, blame.others)
    return (
        _at_flag(blame)
        or _at_library_decorator(blame)
        or (blame.fork and _at_fork(blame.fork, blame.callers, blame.others))
        or _lead(blame.callers, blame.others)
    )


def behind_message(history: History, call: Call) -> Decision | None:
    """For a send or a recv that its peer has not answered. Only the peer runs the condition."""
    fork = forks.before_message(history, call)
    if fork is None or fork.theirs is None:
        return None
    peer, control = call.operation.peer, fork.control
    values = {name: {peer: value} for name, value in fork.theirs.values.items()}
    sides = (Side((peer,), control.misses_if),)
    return Decision(
        "branch", fork.frame, sides, True, exit=control.exit, exit_line=control.exit_line, values=values
    )


def _at_fork(fork: Fork, one: RankSet, other: RankSet) -> Decision:
    callers, others = (one, other) if fork.caller in one.ranks else (other, one)
    control, sources = fork.control, callers.sources
    is_about_rank = fork.is_about_rank(others.rank)
    is_in_a_wrapper = control.kind == "branch" and sources.function(fork.stack[fork.depth]).runs_callers_code
    if is_in_a_wrapper and (line := _decorator_below(callers, fork.stack, fork.depth) or _supplier(fork)):
        sides = Side(callers.ranks, True), Side(others.ranks, False)
        return Decision("decorator", line, sides, fork.is_observed, is_about_rank=is_about_rank)
    return Decision(
        kind="branch" if control.kind == "branch" else "loop",
        frame=fork.frame,
        sides=(Side(callers.ranks, not control.misses_if), Side(others.ranks, control.misses_if)),
        is_observed=fork.is_observed,
        is_about_rank=is_about_rank,
        exit=control.exit,
        exit_line=control.exit_line,
        may_start_late=control.kind == "loop" and control.reads_counter,
        values=_differing({**_values(callers, fork.own), **_values(others, fork.theirs)}, callers, others),
    )


def _at_flag(blame: Blame) -> Decision | None:
    """The condition in front of the flag if that was seen, as it has the values; or else the flag's own line."""
    found = flags.behind(blame)
    if found is None:
        return None
    setters, others, flag = found
    if fork := forks.before_flag(setters, others, flag.site.stack, flag.number):
        return _at_fork(fork, setters, others)
    line = flag.site.user_frame
    return line and Decision("flag", line, (Side(setters.ranks, True), Side(others.ranks, False)), True)


def _at_library_decorator(blame: Blame) -> Decision | None:
    """One such as `rank_zero_only`. The stack shows that the callers went through it."""
    callers, others = blame.callers, blame.others
    for stack in (callers.stack, callers.call.site.origin if callers.call else ()):
        start = control_flow.parting(stack, others.stack or callers.previous).depth
        for depth in (
            depth for depth in range(start, len(stack)) if frameworks.runs_on_one_rank(stack[depth])
        ):
            if line := _decorator_below(callers, stack, depth):
                sides = Side(callers.ranks, True), Side(others.ranks, False)
                return Decision("decorator", line, sides, is_observed=True, is_about_rank=True)
    return None


def _decorator_below(callers: RankSet, stack: Stack, depth: int) -> Frame | None:
    """The decorator of the function that the wrapper at this depth has called."""
    called = next((frame for frame in stack[depth + 1 :] if not frame.library), None)
    line = callers.sources.function(called).decorator if called else 0
    return called._replace(line=line) if called and line else None


def _supplier(fork: Fork) -> Frame | None:
    """The line that handed the function to a wrapper, as in `run_on_main(save)`."""
    above, below = fork.stack[fork.depth - 1 : fork.depth], fork.stack[fork.depth + 1 : fork.depth + 2]
    return above[0] if above and below and not above[0].library and not below[0].library else None


def _lead(one: RankSet, other: RankSet) -> Decision | None:
    """The latest branch of this step at which one set took a way that the other has never taken."""
    leads = [
        (turn.position - _end_of(these), turn, these, rest)
        for these, rest in ((one, other), (other, one))
        for turn in these.path.first_turns
        if turn.way.kind == "branch"
        and turn.way.changes_data
        and _start_of_step(these) <= turn.position < _end_of(these)
        and not rest.path.first_on(turn.way)
        and rest.path.first_on(turn.way.opposite)
    ]
    if not leads:
        return None
    # Of one gap between calls, the first: later differences may only follow from it.
    _, turn, these, rest = max(leads, key=lambda lead: (lead[0], -lead[1].number))
    theirs = rest.path.last_on(turn.way.opposite, _end_of(rest))
    sides = Side(these.ranks, turn.way.taken), Side(rest.ranks, not turn.way.taken)
    decision = Decision("branch", turn.way.frame, sides, is_observed=False, is_a_lead=True)
    return replace(
        decision, values=_differing({**_values(these, turn), **_values(rest, theirs)}, these, rest)
    )


def _start_of_step(these: RankSet) -> int:
    same = [call for call in these.earlier if these.call and call.site.identity == these.call.site.identity]
    start = same[-1:] or these.earlier[-_CALLS_BACK:][:1]
    return start[0].number if start else 0


def _end_of(these: RankSet) -> int:
    last = these.call or next(reversed(these.earlier), None)
    return (last.number if last else 0) + (0 if these.call else 1 << 32)


def _values(these: RankSet, turn: Turn | None) -> dict[int, Mapping[str, Value]]:
    """By rank. The other ranks of the set took the same way, the last time before their own calls."""
    if turn is None:
        return {}
    found = {these.rank: turn.values}
    calls = these.history.calls_at(these.call.group, these.call.seq) if these.call else {}
    for rank in [rank for rank in these.ranks if rank != these.rank][:_MOST_RANKS]:
        own = these.history.ranks[rank].path.last_on(turn.way, calls[rank].number if rank in calls else None)
        found |= {rank: own.values} if own else {}
    return found


def _differing(
    values: Mapping[int, Mapping[str, Value]], one: RankSet, other: RankSet
) -> dict[str, dict[int, Value]]:
    names = dict.fromkeys(name for own in values.values() for name in own)
    by_name = {
        name: {rank: own[name] for rank, own in sorted(values.items()) if name in own} for name in names
    }
    return {
        name: found
        for name, found in by_name.items()
        if one.rank in found and other.rank in found and repr(found[one.rank]) != repr(found[other.rank])
    }
