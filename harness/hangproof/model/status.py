"""A running job at one moment, as `hangproof status` shows it."""

from __future__ import annotations

from typing import Literal, NamedTuple

from hangproof.model.history import Call, CallSite
from hangproof.model.notes import SlowRank

# "queued": its host has gone on, but its device cannot get past the call.
Doing = Literal["no record", "exited", "exiting", "starting", "working", "waiting", "queued"]


class RankStatus(NamedTuple):
    rank: int
    doing: Doing
    step: int = 0
    calls: int = 0
    rate: float | None = None  # each second: steps, or calls if the job has made no step
    call: Call | None = None  # the one that it is held up by, or else its latest
    site: CallSite | None = None
    seconds: float = 0.0  # since it began to wait, or else since that call
    awaited: tuple[int, ...] = ()


class JobStatus(NamedTuple):
    folder: str
    backends: tuple[str, ...]
    ranks: tuple[RankStatus, ...]
    slow: tuple[SlowRank, ...]
    is_broken: bool  # by its calls alone
    has_report: bool
