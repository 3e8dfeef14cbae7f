"""Lines that are said only once, and so must not get lost in a test's captured output."""

from __future__ import annotations

import contextlib
import sys

from hangproof.report.escaping import printable

said: list[str] = []  # the pytest plugin takes them, for its summary


def say(message: str) -> None:
    said.append(printable(f"hangproof: {message}"))
    with contextlib.suppress(OSError, ValueError):
        print(said[-1], file=sys.stderr, flush=True)
