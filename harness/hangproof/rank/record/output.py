"""Keep the end of what a watched rank prints, for the page.

The copy is made in `sys.stdout` and `sys.stderr`, so the descriptors stay the job's own terminal, pipe or file.
What native code writes is therefore not seen.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from typing import Any

from hangproof.ledger.output import OutputWriter
from hangproof.rank.patching import hide_from_dynamo, wrap
from hangproof.rank.state import state


def keep(stem: str) -> None:
    """From now on, beside this ledger."""
    state.output = None
    with contextlib.suppress(OSError):  # a full disk
        state.output = OutputWriter(stem)
        state.install_once(_install)


def _install() -> None:
    hide_from_dynamo(OutputWriter.write, callees=True)
    for stream in {id(stream): stream for stream in (sys.stdout, sys.stderr)}.values():
        with contextlib.suppress(AttributeError):
            wrap(stream, "write", _copying)


def _copying(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    __tracebackhide__ = True
    if state.output and args and type(args[0]) is str:
        state.output.write(args[0])
    return original(*args, **kwargs)
