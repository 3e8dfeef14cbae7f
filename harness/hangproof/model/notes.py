"""Facts that are worth knowing beside a finding. report/notes.py puts them into words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from hangproof.model import causes
from hangproof.model.history import Call
from hangproof.model.verdict import Outcome

Ranks = tuple[int, ...]


class InsideTry(NamedTuple):
    """A `try` could have made a rank miss the call, too."""

    line: int


class WatchdogAborted(NamedTuple):
    ranks: Ranks
    seconds: float


class HandledSignal(NamedTuple):
    rank: int
    signal: int


class NeverWaitedFor(NamedTuple):
    call: Call
    missing: Ranks


class LastWait(NamedTuple):
    """Where a record with no ending stops."""

    waiters: causes.Waiters
    missing: Ranks


class OtherAttempt(NamedTuple):
    number: int
    total: int
    outcome: Outcome
    evidence: causes.Evidence


class RanksResult(NamedTuple):
    """How the ranks ended, where the command around them failed."""

    evidence: causes.Evidence


class FaultRole(NamedTuple):
    role: Literal["is the failure", "exposed a bug", "led to a crash"]


class LeftRunning(NamedTuple):
    pass


class SilentNode(NamedTuple):
    folder: str


class NoRecord(NamedTuple):
    nodes: Mapping[int, int | None]  # of each such rank, if that is known


class LedgerGap(NamedTuple):
    ranks: Ranks
    reason: str  # as the ledger gives it


class NoSource(NamedTuple):
    file: str


class Unreadable(NamedTuple):
    error: str  # the message, which names the file
    hides_ending: bool = False


class EarlierVerdict(NamedTuple):
    outcome: str
    summary: str


class DumpLimit(NamedTuple):
    """Something that no Flight Recorder dump can show."""

    limit: Literal["not simultaneous", "gloo"]


class DumpEndsEarly(NamedTuple):
    ranks: Ranks
    op: str
    passed_by: Ranks


class DumpsWrapped(NamedTuple):
    ranks: Ranks
    lost: int


class DumpsReadInPart(NamedTuple):
    calls: int


class DumpsAreNewer(NamedTuple):
    version: str


class DumpsLackStacks(NamedTuple):
    ranks: Ranks


Note = (
    InsideTry | WatchdogAborted | HandledSignal | NeverWaitedFor | LastWait | OtherAttempt | RanksResult
    | FaultRole | LeftRunning | SilentNode | NoRecord | LedgerGap | NoSource | Unreadable | EarlierVerdict
    | DumpLimit | DumpEndsEarly | DumpsWrapped | DumpsReadInPart | DumpsAreNewer | DumpsLackStacks
)  # fmt: skip
