"""Stacks as text."""

from __future__ import annotations

import itertools

from hangproof.model.frames import Stack, innermost_user_frame
from hangproof.model.history import History, RankLog, ThreadStack
from hangproof.model.wording import count_of, name_ranks
from hangproof.report.phrases import name_frame

_MAX_STACKS = 16
_THREADS = {"thread": ", another thread", "child": ", a child process"}


def grouped(history: History, cwd: str) -> list[str]:
    """Each rank's stacks, once for all the ranks that have the same."""
    alike: dict[tuple[ThreadStack, ...] | str, list[int]] = {}
    for rank, log in history.ranks.items():
        own = tuple(s for s in log.stacks if s.thread == "main" or innermost_user_frame(s.stack))
        alike.setdefault(own or _why_no_stack(log), []).append(rank)
    lines = []
    for threads, ranks in list(alike.items())[:_MAX_STACKS]:
        if isinstance(threads, str):
            lines.append(f"{name_ranks(ranks)}: {threads}")
            continue
        for entry in threads:
            which = _THREADS.get(entry.kind, "") + (", which sleeps in a loop" if entry.is_polling else "")
            lines += [f"{name_ranks(ranks)}{which}:", *frame_lines(history, entry.stack, cwd)]
    if others := [rank for ranks in list(alike.values())[_MAX_STACKS:] for rank in ranks]:
        lines.append(f"{name_ranks(others)}: see the full report")
    for stack in dict.fromkeys(history.other_stacks):
        lines += ["a process that is not one of these ranks:", *frame_lines(history, stack, cwd)]
    return lines


def _why_no_stack(log: RankLog) -> str:
    if log.absent:
        return "no record"
    if not log.gone:
        return "no stack (stopped, or not yet started)"
    return "exited" if log.exit_code is None else f"exited with status {log.exit_code}"


def frame_lines(history: History, stack: Stack, cwd: str) -> list[str]:
    """Outermost first, with each stretch of library frames folded into a line."""
    start = next((i for i, frame in enumerate(stack) if not frame.library), 0)
    lines = []
    for is_library, run in itertools.groupby(stack[start:], key=lambda frame: bool(frame.library)):
        frames = list(run)
        if is_library:
            libraries = ", ".join(dict.fromkeys(frame.library for frame in frames))
            lines.append(
                f"  ({count_of(len(frames), 'frame')} of {libraries}, ending in {frames[-1].function})"
            )
            continue
        for frame in frames:
            text = (history.sources.text(frame.file, frame.line) or "").strip()[:200]
            lines.append(f"  {name_frame(frame, cwd)}{f': {text}' if text else ''}")
    return lines
