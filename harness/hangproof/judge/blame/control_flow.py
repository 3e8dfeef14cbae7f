"""Compare two call stacks through the control flow around them."""

from __future__ import annotations

from typing import NamedTuple

from hangproof import frameworks
from hangproof.model.frames import Stack
from hangproof.model.source import Block, Sources


class Parting(NamedTuple):
    """Where two stacks go different ways."""

    depth: int
    by_line: bool  # two lines of one function; otherwise one line called two functions, or a stack ended


def parting(a: Stack, b: Stack) -> Parting:
    for depth, (one, other) in enumerate(zip(a, b, strict=False)):
        if (one.file, one.function) != (other.file, other.function):
            return Parting(depth, False)
        if one.line != other.line:
            return Parting(depth, True)
    return Parting(min(len(a), len(b)), False)


def own_blocks(sources: Sources, stack: Stack, other: Stack) -> list[tuple[int, Block]]:
    """The blocks that `stack` is in and `other` is not, with their depths, outermost first."""
    start, by_line = parting(stack, other)
    return [
        (depth, block)
        for depth in range(start, len(stack))
        for block in sources.blocks(stack[depth])
        if not (depth == start and by_line and block.holds(other[depth].line))
    ]


def guard(sources: Sources, stack: Stack, other: Stack) -> tuple[int, Block] | None:
    """The first condition of the user's that `stack` passed and `other` need not have."""
    found = [
        (depth, block)
        for depth, block in own_blocks(sources, stack, other)
        if block.kind != "loop" and not stack[depth].library
    ]
    for depth in range(parting(stack, other).depth, len(stack)):
        if frameworks.runs_on_one_rank(stack[depth]):
            found.append((depth, Block("branch", 0, 0, 0)))
    # A branch says more than an early return, which is often only `if world_size == 1`.
    return min(found, key=lambda item: (item[1].kind != "branch", item[0]), default=None)


def are_alternatives(sources: Sources, a: Stack, b: Stack) -> bool:
    """Whether the stacks are in two branches of one statement, so that a rank runs one or the other."""
    depth, by_line = parting(a, b)
    if not by_line:
        return False

    def headers(stack: Stack, other: Stack) -> set[int]:
        blocks = own_blocks(sources, stack, other)
        return {block.header for at, block in blocks if at == depth and block.kind == "branch"}

    return bool(headers(a, b) & headers(b, a))


def comes_first(sources: Sources, a: Stack, b: Stack, previous: Stack) -> bool | None:
    """Whether a rank that last called from `previous` reaches `a` before `b`. None if it cannot be told."""
    depth, by_line = parting(a, b)
    if not by_line or are_alternatives(sources, a, b):
        return None
    shared = parting(a, previous)
    if shared.depth < depth or (shared.depth == depth and not shared.by_line) or len(previous) <= depth:
        return a[depth].line < b[depth].line  # the function was entered since
    start = previous[depth].line
    loops = [block for block in reversed(sources.blocks(previous[depth])) if block.kind == "loop"]

    def distance(stack: Stack) -> tuple[int, bool, int]:
        line = stack[depth].line
        level = next((i for i, loop in enumerate(loops) if loop.holds(line)), len(loops))
        behind = line < start or (line == start and not continues(sources, stack, previous, depth))
        # The other branch of the previous call's `if` is reached only in the next turn, wherever it stands.
        is_other_branch = line != start and are_alternatives(sources, stack, previous)
        return (level, behind or is_other_branch, line)

    return distance(a) < distance(b)


def continues(sources: Sources, stack: Stack, previous: Stack, depth: int) -> bool:
    """Whether `stack` can be a later call of the statement, at `depth`, that made the previous one."""
    below, by_line = parting(stack, previous)
    if by_line and stack[below].line > previous[below].line:
        return True
    inner = range(depth + 1, min(below + 1, len(previous)))
    return any(block.kind == "loop" for at in inner for block in sources.blocks(previous[at]))


def starts_iteration(sources: Sources, stack: Stack, previous: Stack) -> bool:
    """Whether `stack` begins another step. A framework's search for a free file name is a loop, but no step."""
    depth, by_line = parting(stack, previous)
    looping = [frame for frame in stack[: depth + 1] if any(b.kind == "loop" for b in sources.blocks(frame))]
    if looping and not frameworks.loops_over_steps(looping[-1]):
        return False
    return stack[depth].line < previous[depth].line if by_line else depth == len(stack)


def leaves_loop(sources: Sources, stack: Stack, other: Stack, previous: Stack) -> bool:
    """Whether `stack` and `previous` are in a loop that `other` is outside."""
    inside = parting(stack, previous)
    return any(
        block.kind == "loop"
        and frameworks.loops_over_steps(stack[depth])
        and (
            depth < inside.depth
            or (depth == inside.depth and inside.by_line and block.holds(previous[depth].line))
        )
        for depth, block in own_blocks(sources, stack, other)
    )


def share_a_loop(sources: Sources, a: Stack, b: Stack) -> bool:
    """Whether a rank can pass one of the stacks by and come round to the other."""
    depth, by_line = parting(a, b)
    outer = (block for frame in a[:depth] for block in sources.blocks(frame))
    here = (block for block in sources.blocks(a[depth]) if block.holds(b[depth].line)) if by_line else ()
    return any(block.kind == "loop" for block in (*outer, *here))


def is_hook(stack: Stack, other: Stack) -> bool:
    """Whether a framework called the user's code on `stack` while `other` stayed in the framework."""
    depth, by_line = parting(stack, other)
    in_framework = 0 < depth < len(stack) and bool(stack[depth if by_line else depth - 1].library)
    return (
        in_framework
        and any(not frame.library for frame in stack[depth:])
        and all(frame.library for frame in other[depth:])
    )
