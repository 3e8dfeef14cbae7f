"""Give each distinct call stack a number, cheaply. No frame is kept and no local is read."""

from __future__ import annotations

import gc
import sys
import threading
from operator import is_
from types import CodeType, FrameType, TracebackType

from hangproof.ledger.writer import Writer
from hangproof.model.frames import Frame, Stack, frame_at

_MAX_MESSAGE = 2000


class Sites:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._seen: dict[tuple[object, ...], list[tuple[list[CodeType], int]]] = {}
        self._stacks: dict[int, Stack] = {0: ()}
        self._definitions: dict[Frame, int] = {}
        self._blamed = (0, 0)
        self._exceptions: dict[tuple[str, Stack], int] = {}

    def at(self, top: FrameType | None, label: str = "", origin: int = 0) -> int:
        if top is None:
            # Autograd runs CUDA hooks on a thread of its own, on behalf of the thread in `backward`.
            top = _main_thread_frame()
        key: list[object] = [label, origin]
        codes = []
        frame = top
        while frame is not None:
            key.append(frame.f_lasti)
            codes.append(frame.f_code)
            frame = frame.f_back
        # Hashing a code object is slow, so they are only compared.
        candidates = self._seen.setdefault(tuple(key), [])
        for known, site in candidates:
            if all(map(is_, known, codes)):
                return site
        site = self._define(_walk(top), label, origin)
        candidates.append((codes, site))
        return site

    def at_definition(self, code: CodeType) -> int:
        """A site for a function's first line."""
        frame = frame_at(code.co_filename, code.co_firstlineno, code.co_name)
        if frame not in self._definitions:
            self._definitions[frame] = self._define((frame,), "", 0)
        return self._definitions[frame]

    def of_exception(self, error: BaseException) -> int:
        origin = self._blamed[1] if self._blamed[0] == id(error) else 0
        name, stack = type(error).__name__, _unwound(error.__traceback__)
        if (name, stack) not in self._exceptions:
            try:
                message = str(error)[:_MAX_MESSAGE]
            except Exception:
                message = ""
            self._exceptions[name, stack] = self._writer.define(
                "exception", type=name, message=message, stack=stack, origin=self._stacks[origin]
            )
        return self._exceptions[name, stack]

    def blame(self, error: BaseException, origin: int) -> None:
        """Tie an exception that a framework raised to the user's line behind it."""
        if origin and all(frame.library for frame in _unwound(error.__traceback__)):
            self._blamed = (id(error), origin)

    def _define(self, stack: Stack, label: str, origin: int) -> int:
        site = self._writer.define("site", stack=stack, label=label, origin=self._stacks[origin])
        self._stacks[site] = stack
        return site


def _main_thread_frame() -> FrameType | None:
    # On Python 3.11, a collection inside `_current_frames` deadlocks if it frees a `threading.local`.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames().get(threading.main_thread().ident or 0)
    finally:
        if collecting:
            gc.enable()


def _walk(frame: FrameType | None) -> Stack:
    frames: list[Frame] = []
    while frame is not None:
        frames.append(frame_at(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name))
        frame = frame.f_back
    return _visible(frames[::-1])


def _unwound(traceback: TracebackType | None) -> Stack:
    frames: list[Frame] = []
    while traceback is not None:
        code = traceback.tb_frame.f_code
        frames.append(frame_at(code.co_filename, traceback.tb_lineno, code.co_name))
        traceback = traceback.tb_next
    return _visible(frames)


def _visible(frames: list[Frame]) -> Stack:
    """From the user's first frame on, without ours: what started the rank differs and means nothing."""
    start = next((i for i, frame in enumerate(frames) if not frame.library), 0)
    return tuple(frame for frame in frames[start:] if frame.library != "hangproof")
