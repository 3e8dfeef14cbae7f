"""Why the supervision of a job stopped."""

from __future__ import annotations

from typing import Literal, NamedTuple

# The least telling first. Two are reported but end nothing: "waiting", a long wait beside a rank that works, and
# "spinning", a stall that may be only a long kernel.
Reason = Literal["unknown", "exited", "signal", "waiting", "timeout", "spinning", "stall", "proof"]


class Ending(NamedTuple):
    reason: Reason
    seconds: float = 0.0  # the limit that was reached
    signal: int = 0
    status: int | None = None  # of a watched command that has exited
