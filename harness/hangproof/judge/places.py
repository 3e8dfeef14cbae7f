"""The lines of the user's code that a finding points to."""

from __future__ import annotations

from collections.abc import Container, Iterable
from itertools import islice, takewhile

from hangproof.model.findings import Place
from hangproof.model.frames import Frame, Stack, innermost_user_frame
from hangproof.model.history import Call, History, RankLog

Candidate = tuple[int, Frame | None]  # a rank, and its line if it has one
_MOST_PLACES = 3
_PROCESS_WAITS = ("/multiprocessing/connection.py", "/multiprocessing/popen_fork.py")


def places_of(candidates: Iterable[Candidate]) -> tuple[Place, ...]:
    """The first few candidates that have a line, each line once."""
    places: dict[tuple[str, int], Place] = {}
    for rank, frame in candidates:
        if frame:
            places.setdefault((frame.file, frame.line), Place(rank, frame))
    return tuple(places.values())[:_MOST_PLACES]


def call_lines(calls: Iterable[Call]) -> list[Candidate]:
    return [(call.rank, call.site.user_frame) for call in calls]


def lines_outside_ranks(history: History) -> list[Candidate]:
    """Where the processes are that are no ranks, or not yet."""
    rank = history.absent[0] if len(history.absent) == 1 else -1
    return [(rank, innermost_user_frame(stack)) for stack in history.other_stacks]


def current_lines(log: RankLog, usual: Container[tuple[str, str]] = ()) -> list[Candidate]:
    """Where a rank is, by its stacks. A stuck worker or thread comes before the line that waits for it.

    `usual` has the functions, by file and name, in which ranks that are not stuck have a thread or a child too.
    """
    if not log.stacks and not log.gone:  # it could not answer, so take its last recorded line
        return call_lines([wait.call for wait in log.waits.values()] or list(islice(reversed(log.calls), 1)))
    main = innermost_user_frame(log.main_stack)
    waits_in_library = not log.main_stack or bool(log.main_stack[-1].library)
    awaited: list[Frame] = []
    rest: list[Frame] = []
    others = list(log.stacks[1:])
    if any(entry.kind != "child" and _waits_for_a_process(entry.stack) for entry in log.stacks):
        others.sort(key=lambda entry: entry.kind != "child")
    for entry in others:
        stack, frame = entry.stack, innermost_user_frame(entry.stack)
        if entry.is_polling and main:  # with the main thread gone, it is what keeps the rank from exiting
            continue
        if frame and frame != main:  # a forked worker's stack starts with the frames that its parent had
            is_idle = (frame.file, frame.function) in usual and (entry.kind == "thread" or stack[-1].library)
            (awaited if waits_in_library and (main is None or not is_idle) else rest).append(frame)
    return [(log.rank, frame) for frame in (*awaited, main, *rest)]


def _waits_for_a_process(stack: Stack) -> bool:
    innermost = takewhile(lambda frame: frame.library == "python", reversed(stack))
    return any(frame.is_in_standard_library(*_PROCESS_WAITS) for frame in innermost)
