"""Count the job's callbacks on futures. torch runs them on threads of its own, where they may make a call."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from hangproof.rank.patching import wrap
from hangproof.rank.state import state

__tracebackhide__ = True  # pytest leaves these frames out of the job's tracebacks


def install() -> None:
    for name in ("then", "add_done_callback"):
        wrap(torch._C.Future, name, _attaching)


def _attaching(original: Callable[..., Any], future: Any, callback: Any) -> Any:
    return original(future, _Counted(callback) if callable(callback) else callback)


class _Counted:
    """Is in `state.callbacks` until it has run, or torch has let go of it."""

    def __init__(self, callback: Callable[[Any], Any]) -> None:
        self._callback = callback
        state.callbacks.add(id(self))

    def __call__(self, future: Any) -> Any:
        try:
            return self._callback(future)
        finally:
            state.callbacks.discard(id(self))

    def __del__(self, pending: set[int] = state.callbacks) -> None:  # at exit, our globals may be gone
        pending.discard(id(self))
