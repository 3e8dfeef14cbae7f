"""Why the supervision of a job stopped."""

from __future__ import annotations

from typing import Literal, NamedTuple

Reason = Literal["unknown", "exited", "signal", "timeout", "stall", "proof"]  # the least telling first


class Ending(NamedTuple):
    reason: Reason
    seconds: float = 0.0  # the limit that was reached
    signal: int = 0
    status: int | None = None  # of a watched command that has exited
