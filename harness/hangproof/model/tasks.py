"""Ranks that take tasks from a queue, as a pool's workers do. Python 3.8 loads this too."""

from __future__ import annotations

from hangproof.model.frames import Frame, Stack

_LOOPS = (
    ("multiprocessing/pool.py", "worker"),
    ("concurrent/futures/process.py", "_process_worker"),
    ("torch/testing/_internal/common_distributed.py", "_worker_loop"),
)


def is_a_worker_loop(frame: Frame) -> bool:
    return any(frame.file.endswith(file) and frame.function == function for file, function in _LOOPS)


def waits_on_a_queue(stack: Stack) -> bool:
    """With no timeout, on a queue or a pipe of `multiprocessing`. All readers but one wait for its lock."""
    innermost = [frame.function for frame in stack[-2:] if "/multiprocessing/" in frame.file]
    return innermost in (["_recv_bytes", "_recv"], ["get", "__enter__"])


def is_between_tasks(stack: Stack) -> bool:
    callers = (frame for frame, callee in zip(stack, stack[1:]) if callee.function == "get")  # noqa: B905, RUF007
    return waits_on_a_queue(stack) and any(map(is_a_worker_loop, callers))
