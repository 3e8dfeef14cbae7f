"""Say what the collectives of a block of framework code carry, and which line of the user's caused them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from hangproof.rank.state import state


@contextlib.contextmanager
def attributed(label: str, origin: int = 0) -> Iterator[None]:
    if state.recorder is None:
        yield
        return
    thread, sites = state.recorder.thread, state.recorder.sites
    before = thread.label, thread.origin
    thread.label, thread.origin = label, origin
    try:
        yield
    except Exception as error:
        sites.blame(error, origin)
        raise
    finally:
        thread.label, thread.origin = before
