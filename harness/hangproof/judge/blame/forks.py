"""Find the condition at which two sets of ranks parted, in the paths that they recorded.

Only the conditions that decide whether a call is made are compared, so a harmless `if rank == 0: print` in between
is never seen. Both paths are followed in step from the last call that the two ranks made together.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple

from hangproof import frameworks
from hangproof.judge.blame.rank_set import Fork, RankSet
from hangproof.model.frames import Stack, user_frames
from hangproof.model.history import Call, History
from hangproof.model.paths import Line, Path, Turn
from hangproof.model.source import Control, Sources

Controls = dict[Line, list[tuple[int, Control]]]  # each with the depth of its frame
_MOST_CALLS_BACK = 8


class Window(NamedTuple):
    """A stretch of one rank's path, between two records."""

    path: Path
    start: int
    end: int | None

    def turns_on(self, lines: set[Line]) -> list[Turn]:
        return [turn for turn in self.path.between(self.start, self.end) if turn.way.line in lines]


def find(one: RankSet, other: RankSet) -> Fork | None:
    """The earliest condition that led one set past the other's call."""
    ours, theirs = _missed(one, other), _missed(other, one)
    if not (ours and theirs):
        return ours or theirs
    if ours.frame == theirs.frame and ours.control.kind == "branch":
        return replace(ours, has_two_calls=True)
    return ours if _order(ours.own) <= _order(theirs.theirs) else theirs


def first_skip(history: History, a: Sequence[Call], b: Sequence[Call], at: int) -> int | None:
    """An earlier position at which one rank passed a call over, so that its later ones paired a step apart.

    Ranks that have since left that loop together, or that have skipped equally often, are in step again.
    """
    paths = [history.ranks[calls[0].rank].path for calls in (a, b) if calls]
    if len(paths) < 2 or not all(paths):
        return None
    skips: list[tuple[int, int]] = []  # the position, and the rank that skipped
    known: dict[int, Controls] = {}
    loops: set[Line | None] | None = None  # those that all the calls since are in. None is a framework's
    for position in reversed(range(0 if a[0].seq == 0 else 1, min(at, len(b)))):
        calls, stack = (a[position], b[position]), a[position].site.stack
        if calls[0].site.identity not in known:
            known[calls[0].site.identity] = controls_of(history.sources, stack)
        controls = known[calls[0].site.identity]
        own_loops: set[Line | None] = {line for line, found in controls.items() if found[0][1].kind == "loop"}
        if any(frame.library and frameworks.loops_over_steps(frame) for frame in stack):
            own_loops.add(None)
        loops = own_loops if loops is None else loops & own_loops
        if not loops:
            break
        if calls[0].site.identity != calls[1].site.identity:
            continue
        windows = [
            Window(path, _number_before(history, side, position), side[position].number)
            for path, side in zip(paths, (a, b), strict=True)
        ]
        for skipper, (own, theirs) in ((calls[1].rank, windows), (calls[0].rank, windows[::-1])):
            found = _compare(controls, own, theirs)
            if found and not found[1].ends_a_loop and _loop_of(found[0], controls) in loops:
                skips.append((position, skipper))
    (most, count), *rest = Counter(rank for _, rank in skips).most_common() or [(0, 0)]
    if count == sum(others for _, others in rest):
        return None
    return min(position for position, rank in skips if rank == most)


def _number_before(history: History, calls: Sequence[Call], position: int) -> int:
    """The record of the call before this one. For a group's first, that is the rank's last on any other group."""
    if position:
        return calls[position - 1].number
    numbers = (call.number for call in history.ranks[calls[0].rank].known_calls if not call.thread)
    return max(takewhile(calls[0].number.__gt__, numbers), default=0)


def before_message(history: History, call: Call) -> Fork | None:
    """The new turn by which a peer missed its end of this send or recv, which it had made before."""
    log = history.ranks[call.rank]
    earlier = (each.partner for each in log.calls if each.site.identity == call.site.identity)
    usual = next((each for each in earlier if each and each.rank == call.operation.peer), None)
    if usual is None:
        return None
    controls = controls_of(history.sources, usual.site.stack)
    # It may lie far back, as the peer's later messages have each answered an earlier call.
    turns = [turn for turn in history.ranks[usual.rank].path.first_turns if turn.position >= usual.number]
    for turn in (
        turn for turn in reversed(turns) if turn.way.kind == "branch" and not log.path.first_on(turn.way)
    ):
        if found := _leading_past(controls, turn, turns):
            return Fork(call.rank, usual.site.stack, *found, theirs=turn)
    return None


def controls_of(sources: Sources, stack: Stack) -> Controls:
    found: Controls = defaultdict(list)
    for depth, frame in enumerate(stack):
        for control in () if frame.library else sources.controls(frame):
            found[frame.file, control.header].append((depth, control))
    return dict(found)


def before_flag(setters: RankSet, others: RankSet, stack: Stack, number: int) -> Fork | None:
    """The condition under which only one set reached the line that sets a framework's flag."""
    for own, theirs in _windows(setters, others, number, None):
        if found := _compare(controls_of(setters.sources, stack), own, theirs):
            return Fork(setters.rank, stack, *found)
    return None


def _missed(callers: RankSet, others: RankSet) -> Fork | None:
    call, other_call = callers.call, others.call
    if call is None or call.thread or not (callers.path and others.path):
        return None
    controls = controls_of(callers.sources, callers.stack)
    if other_call and user_frames(others.stack) != user_frames(callers.stack):
        controls = _without_those_passed(controls, controls_of(others.sources, others.stack))
    for own, theirs in _windows(callers, others, call.number, other_call.number if other_call else None):
        if found := _compare(controls, own, theirs):
            return Fork(callers.rank, callers.stack, *found)
    return _in_a_comprehension(controls, callers, others)


def _without_those_passed(controls: Controls, of_other_call: Controls) -> Controls:
    """A condition that let both ranks through in the end does not explain why their calls differ."""

    def is_shared(line: Line, control: Control) -> bool:
        return not control.ends_a_loop and any(control == other for _, other in of_other_call.get(line, ()))

    kept = {
        line: [each for each in found if not is_shared(line, each[1])] for line, found in controls.items()
    }
    return {line: found for line, found in kept.items() if found}


def _windows(
    one: RankSet, other: RankSet, end: int, other_end: int | None
) -> Iterator[tuple[Window, Window]]:
    """From the last call that both made, and then from further back for as long as its lines differ too."""
    history, tried = one.history, 0
    for call in reversed(history.ranks[one.rank].known_calls):
        partner = (
            history.calls_at(call.group, call.seq).get(other.rank) if call.is_collective else call.partner
        )
        if call.number >= end or call.thread or not partner or partner.rank != other.rank:
            continue
        until = other_end if other_end and other_end > partner.number else None
        yield Window(one.path, call.number, end), Window(other.path, partner.number, until)
        tried += 1
        if call.site.identity == partner.site.identity or tried == _MOST_CALLS_BACK:
            return


def _compare(
    controls: Controls, own: Window, theirs: Window
) -> tuple[int, Control, Turn | None, Turn | None] | None:
    """The first control at which `theirs` went past the call and `own` did not, with its depth and both turns."""
    lines = {*controls, *((file, c.last_header) for (file, _), found in controls.items() for _, c in found)}
    partial = lines
    if own.path.is_whole_from(own.start) and theirs.path.is_whole_from(theirs.start):
        partial = own.path.lines_with_a_way_off(own.end) | theirs.path.lines_with_a_way_off(theirs.end)
    our_turns, their_turns = own.turns_on(lines), theirs.turns_on(lines)

    places: dict[Line, deque[int]] = defaultdict(deque)
    for place, turn in enumerate(their_turns):
        places[turn.way.line].append(place)
    reached = 0
    for turn in (turn for turn in our_turns if turn.way.line in controls and turn.way.line not in partial):
        ahead = places[turn.way.line]
        while ahead and ahead[0] < reached:
            ahead.popleft()
        if not ahead:
            continue
        reached = ahead.popleft() + 1
        if (their_turn := their_turns[reached - 1]).way.taken != turn.way.taken:
            if found := _leading_past(
                controls, their_turn, their_turns[reached : ahead[0] if ahead else None]
            ):
                return (*found, turn, their_turn)
            if _leading_past(controls, turn, [later for later in our_turns if later.number > turn.number]):
                return None  # it is `own` that has passed a call over
    return _on_a_rare_way(controls, partial, (own, our_turns), (theirs, their_turns))


def _on_a_rare_way(
    controls: Controls, lines: set[Line], *sides: tuple[Window, list[Turn]]
) -> tuple[int, Control, Turn | None, Turn | None] | None:
    """Where not every turn is known: a way that one rank took here, and that the other had never taken."""
    (own, our_turns), (theirs, their_turns) = sides

    def is_new_to(window: Window, turn: Turn) -> bool:
        first = window.path.first_on(turn.way)
        has_taken = first is not None and (window.end is None or first.position < window.end)
        if turn.way.kind == "handler":  # it has no other way to compare with
            return window is own and not window.turns_on({turn.way.line})
        return turn.way.line in lines and not has_taken and bool(window.path.first_on(turn.way.opposite))

    for at, turn in enumerate(their_turns):
        if is_new_to(own, turn) and (found := _leading_past(controls, turn, their_turns[at + 1 :])):
            return (*found, None, turn)
    for turn in our_turns:
        opposite = turn._replace(way=turn.way.opposite)
        if is_new_to(theirs, turn) and (found := _leading_past(controls, opposite, [])):
            return (*found, turn, None)
    return None


def _leading_past(controls: Controls, turn: Turn, later: list[Turn]) -> tuple[int, Control] | None:
    """The control by which this turn misses the call. A jump counts only if the later turns got to it."""
    file, header = turn.way.line
    taken = {(each.way.line, each.way.taken) for each in (turn, *later)}
    for depth, control in controls.get((file, header), ()):
        has_jumped = not control.exit or ((file, control.last_header), control.last_way) in taken
        if control.misses_if == turn.way.taken and has_jumped:
            return depth, control
    return None


def _in_a_comprehension(controls: Controls, callers: RankSet, others: RankSet) -> Fork | None:
    """Its passes are not recorded, but its start is, with what it loops over."""
    assert callers.call
    for line, ((depth, control), *_) in controls.items():
        if control.kind != "comprehension" or line in controls_of(others.sources, others.stack):
            continue
        starts = [
            Window(these.path, 0, these.call.number if these.call else None).turns_on({line})
            for these in (callers, others)
        ]
        if all(starts) and starts[0][-1].values != starts[1][-1].values:
            return Fork(callers.rank, callers.stack, depth, control, starts[0][-1], starts[1][-1])
    return None


def _loop_of(depth: int, controls: Controls) -> Line | None:
    """The innermost loop around the call at that depth, which may be in a caller."""
    loops = [(at, line) for line, ((at, control), *_) in controls.items() if control.kind == "loop"]
    return max(((at, line[1], line) for at, line in loops if at <= depth), default=(0, 0, None))[2]


def _order(turn: Turn | None) -> float:
    return turn.number if turn else float("inf")
