"""A thread that answers the supervisor's requests for stacks.

It reads the other threads' frames while it holds the GIL, so they cannot change under it, and no signal is
involved. A request is a line in a pipe, and the answer is JSON in a file. Neither has a name: the supervisor
opens them through /proc, and finds the pipe by its inode, which is in the file's label.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import threading
from types import FrameType
from typing import Any

from hangproof.model.frames import frame_at
from hangproof.rank.anonymous import anonymous_file
from hangproof.rank.record.other_threads import native_callers
from hangproof.rank.record.sites import current_frames
from hangproof.rank.state import state
from hangproof.rank.threads import reach

SUFFIX = ".threads"
STACKS = "stacks"
CALLERS = "callers"  # also say which threads could make a collective
UNNUMBERED = -1  # a thread that has made no call
_MAX_FRAMES = 500


def start() -> None:
    """Answer from now on, in this process and in those that it forks."""
    if not state.responder_fds:
        _start_thread()
        state.install_once(_follow_forks)


def _follow_forks() -> None:
    os.register_at_fork(after_in_child=_start_again)


def _start_again() -> None:
    inherited, state.responder_fds = state.responder_fds, {}
    for fd in inherited:
        if _is_still_ours(fd, inherited):
            os.close(fd)
    _start_thread()


def _start_thread() -> None:
    # It inherits the mask, and so never takes a signal that the job's own threads are waiting for.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with contextlib.suppress(OSError, RuntimeError):  # at a limit, or as Python shuts down
            requests, kept_open = os.pipe()
            answers = anonymous_file(f"-{os.fstat(requests).st_ino}{SUFFIX}")
            state.responder_fds = {fd: os.fstat(fd).st_ino for fd in (requests, kept_open, answers)}
            # Not a `threading.Thread`, which the job could find, count or join.
            state.start_thread(_serve, (requests, answers, state.responder_fds))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _is_still_ours(fd: int, inodes: dict[int, int]) -> bool:
    """A job may close all descriptors, as a daemon does, and then get their numbers for files of its own."""
    try:
        return os.fstat(fd).st_ino == inodes[fd]
    except OSError:
        return False


def _serve(requests: int, answers: int, inodes: dict[int, int]) -> None:
    with contextlib.suppress(OSError):
        while _is_still_ours(requests, inodes) and (lines := os.read(requests, 4096)):
            with contextlib.suppress(Exception):  # then the supervisor tries another way
                token, question = lines.decode().splitlines()[-1].split()
                answer = json.dumps({"token": token, **_describe(question == CALLERS)}).encode()
                if _is_still_ours(answers, inodes):
                    os.pwrite(answers, answer + b"\n", 0)


def _describe(with_callers: bool) -> dict[str, Any]:
    recorder = state.recorder
    length = recorder.writer.length if recorder else 0  # first, so that any later call outdates the answer
    has_native_callers = with_callers and native_callers() > 0
    numbers = recorder.thread_numbers if recorder else {}
    known = {thread.ident: thread for thread in threading.enumerate()}
    frames = current_frames()
    del frames[threading.get_ident()]
    threads = []
    for ident, innermost in frames.items():
        thread, stack = known.get(ident), _stack_of(innermost)
        is_main = thread is threading.main_thread()
        is_ours = thread is not None and thread.name.startswith("hangproof-")
        threads.append(
            {
                "id": os.getpid() if is_main else getattr(thread, "native_id", 0) or 0,
                "number": 0 if is_main else numbers.get(ident, UNNUMBERED),
                "frames": [frame_at(f.f_code.co_filename, f.f_lineno, f.f_code.co_name) for f in stack],
                "may_call": with_callers and not is_ours and reach.may_make_a_call(stack),
            }
        )
    return {
        "records": length,
        "threads": threads,
        "has_native_callers": has_native_callers,
        "responder": threading.get_native_id(),
    }


def _stack_of(frame: FrameType | None) -> list[FrameType]:
    """Outermost first."""
    frames: list[FrameType] = []
    while frame is not None and len(frames) < _MAX_FRAMES:
        frames.append(frame)
        frame = frame.f_back
    return frames[::-1]
