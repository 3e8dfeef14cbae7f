"""Guess the condition at which two sets of ranks parted, from their stacks and the source alone."""

from __future__ import annotations

from hangproof.judge.blame import control_flow, forks
from hangproof.judge.blame.rank_set import Fork, RankSet
from hangproof.model.frames import Stack
from hangproof.model.source import Control


def around_call(callers: RankSet, others: RankSet) -> Fork | None:
    """For a call that the others did not make. The first of these tests that sets candidates apart decides."""
    assert callers.call

    def likelihood(fork: Fork) -> tuple[object, ...]:
        control, function = fork.control, callers.sources.function(fork.stack[fork.depth])
        return (
            control.is_about_rank,
            not function.only_passes_on,  # a helper's own condition is mostly `if world_size > 1`
            not control.exit,
            -fork.depth,
            control.header,  # the nearest to the call
        )

    for stack in (callers.stack, callers.call.site.origin):
        candidates = [
            fork
            for fork in _not_shared(callers, stack, others.stack or callers.previous)
            if fork.control.kind == "branch"
            and fork.control.exit != "raise"
            and not _was_not_taken(fork, others)
            and fork.control.exit_line < stack[fork.depth].line
        ]
        if candidates:
            return max(candidates, key=likelihood)
    return None


def in_a_step(callers: RankSet) -> Fork | None:
    """For a call that the others missed in one step, and made from the same line in the next."""
    candidates = _not_shared(callers, callers.stack, ())
    loops = [at for at, fork in enumerate(candidates) if fork.control.kind == "loop"]
    inside = [fork for fork in candidates[loops[-1] :] if not fork.control.ends_a_loop] if loops else []
    return max(inside, key=lambda fork: (not fork.control.reads_counter, fork.control.header), default=None)


def between_calls(one: RankSet, other: RankSet) -> Fork | None:
    """For calls in the two arms of one `if`."""
    theirs = {(fork.frame, fork.control.misses_if) for fork in _not_shared(other, other.stack, one.stack)}
    for fork in _not_shared(one, one.stack, other.stack):
        if not fork.control.exit and (fork.frame, not fork.control.misses_if) in theirs:
            return Fork(fork.caller, fork.stack, fork.depth, fork.control, has_two_calls=True)
    return None


def end_of_loop(callers: RankSet, others: RankSet) -> Fork | None:
    """For a loop that the others have left: its jump if it has one, or else its bound."""
    candidates = _not_shared(callers, callers.stack, others.stack)
    loops = [fork for fork in candidates if fork.control.kind != "branch"]
    if not loops:
        return None
    # If their last call was in the innermost loop too, that one ended. Otherwise they left from further out.
    before = forks.controls_of(callers.sources, callers.previous)
    loop = next((f for f in reversed(loops) if (f.frame.file, f.frame.line) in before), loops[-1])
    jumps = [
        fork
        for fork in candidates
        if (fork.depth, fork.control.loop) == (loop.depth, loop.control.header)
        and fork.control.exit in ("break", "return", "exit")
        and fork.control.header == fork.control.last_header
    ]
    # A limit on the loop's own counter is the same on every rank.
    return next((fork for fork in jumps if not fork.control.reads_counter), loop)


def _was_not_taken(fork: Fork, others: RankSet) -> bool:
    """Whether the others' path shows that they only ever went the caller's way there."""
    ways = {turn.way.taken for turn in others.path.first_turns if turn.way.frame == fork.frame}
    return ways == {not fork.control.misses_if}


def _not_shared(these: RankSet, stack: Stack, other: Stack) -> list[Fork]:
    """The controls of `stack` that a rank at `other` need not have passed, outermost first."""
    start, by_line = control_flow.parting(stack, other)
    shared: tuple[Control, ...] = these.sources.controls(other[start]) if by_line else ()
    return [
        Fork(these.rank, stack, depth, control)
        for depth in range(start, len(stack))
        if not stack[depth].library
        for control in these.sources.controls(stack[depth])
        if depth > start or not any(_is_same(control, each) for each in shared)
    ]


def _is_same(one: Control, other: Control) -> bool:
    return (one.header, one.misses_if, one.exit_line) == (other.header, other.misses_if, other.exit_line)
