"""Read a frame's variables without keeping them alive."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Mapping
from types import CodeType, FrameType
from typing import Any

# The frame's, the caller's, ours and `getrefcount`'s; before 3.11 also the call's. A debugger would hold another.
_REFERENCES = 4 + (sys.version_info < (3, 11))
_SHARING_THE_COPY = frozenset({"locals", "vars", "exec", "eval"})


def may_read(code: CodeType) -> bool:
    """Not in a function that uses the copy which `release` empties."""
    return not code.co_flags & inspect.CO_OPTIMIZED or _SHARING_THE_COPY.isdisjoint(code.co_names)


def release(frame: FrameType, variables: Mapping[str, Any]) -> None:
    """Call this with `frame.f_locals`, held in one variable of the caller.

    Before Python 3.13 that is a copy, which the frame keeps, and with it every tensor in it. This may go with 3.12.
    """
    is_copy = frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if (
        type(variables) is dict
        and is_copy
        and sys.getrefcount(variables) <= _REFERENCES
        and sys.gettrace() is None
    ):
        variables.clear()
