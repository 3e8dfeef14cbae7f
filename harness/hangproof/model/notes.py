"""Facts that are worth knowing beside a finding. report/notes.py puts them into words."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Literal, NamedTuple

from hangproof.model import attached, causes, logs
from hangproof.model.frames import Frame
from hangproof.model.history import Call
from hangproof.model.signs import Sign
from hangproof.model.verdict import Outcome

Ranks = tuple[int, ...]
# How a dump shows that a GPU has stopped: peers finished several of its calls, or all finished one, or it began none.
Standstill = Literal["passed", "left alone", "not started"]


class InsideTry(NamedTuple):
    """A `try` could have made a rank miss the call, too."""

    line: int


class WatchdogAborted(NamedTuple):
    ranks: Ranks
    seconds: float


class HandledSignal(NamedTuple):
    rank: int
    signal: int


class KilledWhenDone(NamedTuple):
    ranks: Ranks


class Rescued(NamedTuple):
    """From torch's deadlock as DDP's reducer frees a group."""

    ranks: Ranks


class LastWait(NamedTuple):
    """Where a record with no ending stops."""

    waiters: causes.Waiters
    missing: Ranks


class OtherAttempt(NamedTuple):
    number: int
    total: int
    outcome: Outcome
    evidence: causes.Evidence


class AlsoFound(NamedTuple):
    """A second finding, such as how the ranks ended where the command around them failed."""

    evidence: causes.Evidence


class FaultRole(NamedTuple):
    role: Literal["is the failure", "exposed a bug", "led to a crash"]


class LeftRunning(NamedTuple):
    grace: float = 0.0  # the seconds without progress after which it will be ended; 0 if it will not


class LeftToRestart(NamedTuple):
    in_notebook: bool


class BetweenTasks(NamedTuple):
    """They are workers of a pool that wait for their next task, and are shown as if they had exited."""

    ranks: tuple[int, ...]


class SilentNode(NamedTuple):
    folder: str


class NoRecord(NamedTuple):
    nodes: Mapping[int, int | None]  # of each such rank, if that is known


class LedgerGap(NamedTuple):
    ranks: Ranks
    reason: str  # as the ledger gives it


class NoSource(NamedTuple):
    file: str


class EditedSource(NamedTuple):
    file: str
    is_shown_as_loaded: bool


class InsideAPackage(NamedTuple):
    package: str


class BeganEarlier(NamedTuple):
    """The oldest records were overwritten before they were read."""

    ranks: Ranks


class Unreadable(NamedTuple):
    error: str  # the message, which names the file
    hides_ending: bool = False


class EarlierVerdict(NamedTuple):
    outcome: str
    summary: str


class DumpLimit(NamedTuple):
    """Something that no Flight Recorder dump can show."""

    limit: Literal["not simultaneous", "gloo", "only unfinished", "marked late"]


class GpuStopped(NamedTuple):
    ranks: Ranks
    sign: Standstill


class NoDump(NamedTuple):
    """Ranks that are not blamed, as they may only have waited for those that are."""

    ranks: Ranks


class OtherLine(NamedTuple):
    """Where a further hang of the same job is."""

    culprits: Ranks
    frame: Frame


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


class SlowRank(NamedTuple):
    call: Call  # one from the line that it is most late for
    usually_by: float
    seconds: float  # for which the others waited, out of the next
    out_of: float


class SlowRanks(NamedTuple):
    ranks: tuple[SlowRank, ...]


class MayDrift(NamedTuple):
    sign: Sign


class Compared(NamedTuple):
    """How much --compare-ranks looked at, on the rank where that was most."""

    steps: int
    batches: int
    metrics: tuple[str, ...]


class ComparisonStopped(NamedTuple):
    step: int
    reason: str


class AboutLog(NamedTuple):
    note: logs.Note


class AboutAttach(NamedTuple):
    note: attached.Note


Note = (
    InsideTry | WatchdogAborted | HandledSignal | KilledWhenDone | LastWait | OtherAttempt | AlsoFound
    | FaultRole | LeftRunning | LeftToRestart | BetweenTasks | Rescued
    | SilentNode | NoRecord | LedgerGap | NoSource | EditedSource | InsideAPackage | BeganEarlier
    | Unreadable | EarlierVerdict
    | DumpLimit | DumpEndsEarly | DumpsWrapped | DumpsReadInPart | DumpsAreNewer | DumpsLackStacks
    | GpuStopped | NoDump | OtherLine | SlowRanks | AboutLog | AboutAttach
    | MayDrift | Compared | ComparisonStopped
)  # fmt: skip
