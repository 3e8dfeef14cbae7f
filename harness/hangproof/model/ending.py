"""Why the supervision of a job stopped."""

from __future__ import annotations

from typing import Literal, NamedTuple

# The least telling first. "waiting", a long wait beside a rank that works, is reported but ends nothing.
Reason = Literal["unknown", "exited", "signal", "waiting", "timeout", "stall", "proof"]


class Ending(NamedTuple):
    reason: Reason
    seconds: float = 0.0  # the limit that was reached
    signal: int = 0
    status: int | None = None  # of a watched command that has exited
