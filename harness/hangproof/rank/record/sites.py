"""Give each distinct call stack a number, cheaply. No frame is kept and no local is read."""

from __future__ import annotations

import gc
import inspect
import sys
import threading
from types import CodeType, FrameType, TracebackType

from hangproof.ledger.writer import Writer
from hangproof.model import ownership
from hangproof.model.frames import Frame, Stack, frame_at
from hangproof.model.ownership import STARTERS

_MAX_MESSAGE = 2000
_MOST_MESSAGES = 200  # of one type, from one place
_MOST_EARLIER, _LONGEST_CHAIN = 3, 100  # exceptions that led to the one that ends a rank
_LONG_WALK = 16  # entries of a key, two for each frame
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR  # their callers change


class _Callers:
    """Stands for all the frames above one, which cannot change while it runs.

    It is kept in that frame's `f_trace`, the only slot that dies with a frame. Python calls that only
    while something traces, and then this does nothing, as an empty slot would.
    """

    __slots__ = ()

    def __call__(self, *event: object) -> None:
        return None


class Sites:
    """The call sites and exceptions that one ledger has defined."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._seen: dict[tuple[object, ...], int] = {}
        self._callers: dict[tuple[object, ...], _Callers] = {}
        self._codes: dict[int, CodeType] = {}  # keeps their ids unique; hashing a code object is slow
        self._sites: dict[tuple[Stack, str, int], int] = {}
        self._stacks: dict[int, Stack] = {0: ()}
        self._blamed: tuple[int, Stack, int] = (0, (), 0)
        self._exceptions: dict[tuple[str, Stack, int], dict[str, int]] = {}  # then by message

    def at(self, top: FrameType | None, label: str = "", origin: int = 0) -> int:
        """The id of the stack that ends in this frame. It is defined in the ledger when first seen."""
        # Autograd runs CUDA hooks on a thread of its own, on behalf of the thread in `backward`.
        frame = top = top or _main_thread_frame()
        key: list[object] = [label, origin]
        while frame is not None:
            key += id(frame.f_code), frame.f_lasti
            if type(frame.f_trace) is _Callers:
                key.append(frame.f_trace)
                break
            frame = frame.f_back
        site = self._seen.get(tuple(key))
        if site is None:
            site = self._seen[tuple(key)] = self._define(_of_a_call(top, self._codes), label, origin)
        if len(key) > _LONG_WALK:
            self._shorten(top, key)
        return site

    def _shorten(self, frame: FrameType | None, key: list[object]) -> None:
        """Mark the frame halfway up. In a loop, a few calls bring the mark down to the loop's own frame."""
        depth = len(key) // 4
        for _ in range(depth - 1):
            frame = frame and frame.f_back
        if frame and frame.f_trace is None and not frame.f_code.co_flags & _RESUMABLE:
            frame.f_trace = self._callers.setdefault(tuple(key[2 + 2 * depth :]), _Callers())

    def below_main_thread(self, site: int) -> int:
        """A site of autograd's thread, such as a hook's, continued up through the line that called `backward`."""
        key = (self.at(None), site)
        if key not in self._seen:
            stack, label, origin = next(known for known, number in self._sites.items() if number == site)
            self._seen[key] = self._define(self._stacks[key[0]] + stack, label, origin)
        return self._seen[key]

    def at_definition(self, code: CodeType) -> int:
        """A site for a function's first line."""
        return self.of_stack((frame_at(code.co_filename, code.co_firstlineno, code.co_name),))

    def of_stack(self, stack: Stack) -> int:
        return self._define(stack, "", 0)

    def of_exception(self, error: BaseException, is_final: bool = False) -> int:
        name = "SystemExit" if isinstance(error, SystemExit) else type(error).__name__
        stack = _unwound(error.__traceback__)
        blamed, raised_at, origin = self._blamed
        origin = origin if (blamed, raised_at) == (id(error), stack[-1:]) else 0
        if is_final and (earlier := _earlier(error)):
            facts = {"type": name, "message": _message(error), "stack": stack, "origin": self._stacks[origin]}
            return self._writer.define("exception", **facts, earlier=earlier)
        return self._define_exception(name, _message(error), stack, origin, is_final)

    def of_exit(self, frame: FrameType, code: object) -> int:
        """The SystemExit that this frame is about to raise."""
        return self._define_exception("SystemExit", str(code)[:_MAX_MESSAGE], _walk(frame, {}), 0, True)

    def _define_exception(self, name: str, message: str, stack: Stack, origin: int, is_final: bool) -> int:
        """A job may catch millions, each with its own message. Past a limit, only one that ends it keeps that."""
        known = self._exceptions.setdefault((name, stack, origin), {})
        if message not in known and len(known) >= _MOST_MESSAGES and not is_final:
            message = ""
        if message not in known:
            known[message] = self._writer.define(
                "exception", type=name, message=message, stack=stack, origin=self._stacks[origin]
            )
        return known[message]

    def blame(self, error: BaseException, origin: int) -> None:
        """Tie an exception that a framework raised to the user's line behind it."""
        stack = _unwound(error.__traceback__)
        if origin and all(frame.library for frame in stack):
            self._blamed = (id(error), stack[-1:], origin)  # an id alone is reused once the error is caught

    def _define(self, stack: Stack, label: str, origin: int) -> int:
        site = self._sites.get((stack, label, origin))
        if site is None:
            site = self._writer.define("site", stack=stack, label=label, origin=self._stacks[origin])
            self._sites[stack, label, origin], self._stacks[site] = site, stack
        return site


def _message(error: BaseException) -> str:
    try:
        return str(error)[:_MAX_MESSAGE]
    except Exception:
        return ""


def _earlier(error: BaseException) -> list[tuple[str, str, Stack]]:
    """Those that Python's traceback shows above it. Of a long chain, the first ones and the latest."""
    chain = [error]
    while len(chain) < _LONGEST_CHAIN:
        last = chain[-1]
        before = last.__cause__ if last.__suppress_context__ else last.__context__
        if before is None or any(before is each for each in chain):
            break
        chain.append(before)
    earlier = chain[:0:-1]
    del earlier[_MOST_EARLIER - 1 : -1]
    return [(type(each).__name__, _message(each), _unwound(each.__traceback__)) for each in earlier]


def stack_at(frame: FrameType) -> Stack:
    return _walk(frame, {})


def _main_thread_frame() -> FrameType | None:
    return current_frames().get(threading.main_thread().ident or 0)


def current_frames() -> dict[int, FrameType]:
    """The innermost frame of each thread."""
    # On Python 3.11, a collection inside `_current_frames` deadlocks if it frees a `threading.local`.
    # Later releases do not collect in the middle of a C function, so this may go with 3.11.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()


def _of_a_call(frame: FrameType | None, codes: dict[int, CodeType]) -> Stack:
    """An installed package that makes calls as it is imported is the program, and so the user's."""
    stack = _walk(frame, codes)
    programs = {each.library for each in stack if each.function == "<module>" and each.library} - STARTERS
    for package in programs:
        ownership.run_as_module(package)
    return _walk(frame, codes) if programs else stack


def _walk(frame: FrameType | None, codes: dict[int, CodeType]) -> Stack:
    frames: list[Frame] = []
    while frame is not None:
        codes[id(frame.f_code)] = frame.f_code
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
    """Drop our frames, and those that started the rank: they differ, and mean nothing."""
    start = next((i for i, frame in enumerate(frames) if frame.library not in STARTERS), 0)
    return tuple(frame for frame in frames[start:] if frame.library != "hangproof")
