"""Wait for a job that can no longer be supervised, after a failure of hangproof's own."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hangproof.launch.launcher import Launcher

_POLL_SECONDS = 0.1


def wait_unwatched(
    launcher: Launcher, has_ranks: Callable[[], bool], signals: Sequence[int], has_time: Callable[[], bool]
) -> bool:
    """Pass the first signal on, and give up at the second. Return False if the time ran out."""
    is_passed_on = False
    while (launcher.status is None or has_ranks()) and len(signals) < 2:
        if not has_time():
            launcher.wind_down([])
            return False
        if signals and not is_passed_on:
            launcher.send(signals[0], to_group=True)
            is_passed_on = True
        launcher.wait(_POLL_SECONDS)
    return True
