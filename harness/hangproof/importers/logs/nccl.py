"""The messages of torch's NCCL process groups, from 1.13 to 2.16, and those that gloo prints from C++."""

from __future__ import annotations

import re
from collections.abc import Iterator

from hangproof.importers.logs import errors
from hangproof.importers.logs.events import Abort, Event
from hangproof.importers.logs.lines import Line
from hangproof.model.logs import DEFAULT_GROUP, Absence, Counters, Failure, StuckWatchdog, Wait
from hangproof.model.operations import Raised

# [Rank 1] up to 2.2, [PG 0 Rank 1] in 2.3, [PG 0 (default_pg) Rank 1] in 2.4, and then
# [PG ID 0 PG GUID 0(default_pg) Rank 1]. ProcessGroupNCCL2 has [TC][rank=1][name=0].
_WHO = re.compile(
    r"\[(?:PG (?:ID )?(?P<id>\d+) ?(?:\([^)]{0,80}\))? ?)?(?:PG GUID (?P<name>\w+)(?:\([^)]{0,80}\))? )?"
    r"Rank (?P<rank>\d{1,6})\]|\[TC\]\[rank=(?P<rank2>\d{1,6})\]\[name=(?P<name2>[^\]]{0,80})\]"
)
_WORK = re.compile(
    r"WorkNCCL\((?:SeqNum=(?P<seq>\d{1,20}), )?OpType=(?P<op>\w+), "
    r"(?:NumelIn=(?P<in>\d{1,20}), NumelOut=(?P<out>\d{1,20}), )?(?:TensorShape=[^A-Z]{0,80})?Timeout"
)
_TIMED_OUT = re.compile(r"Watchdog caught collective|timed out in blocking wait|Operation timed out after")
_COUNTERS = re.compile(
    r"[Ll]ast enqueued (?:NCCL )?work: (-?\d{1,20}),.{0,80}?last completed (?:NCCL )?work: (-?\d{1,20})"
)
_AT_WORK = re.compile(r"(?:at (?:NCCL )?work|at work sequence id): (\d{1,20})[, ]")
_SIGNAL_FROM = re.compile(r"Received a .{0,60}? from +(?:rank (\d{1,6})\b|(this local))")
_ABORT = re.compile(r"taking the entire process down|Aborting process on rank")
_HEARTBEAT = re.compile(r"watchdog got stuck for|Heartbeat monitor timed out|no heartbeat of its watchdog")
_WATCHDOG_ERROR = re.compile(r"(?:terminated with exception:|what\(\):) +(CUDA error: .{0,300})")
_DESYNC = re.compile(
    r"\[(?P<ranks>\d[\d, ]*)\] (?:finished collective #\d+, but didn't join|are the lagging ranks|"
    r"started (?P<op>\w+)$)|#(?P<seq>\d{1,20}) started ranks:"
)
_SAME_SIZE = frozenset("ALLREDUCE BROADCAST REDUCE ALLGATHER _ALLGATHER_BASE _REDUCE_SCATTER_BASE".split())
_SHARDED = frozenset("ALLGATHER _ALLGATHER_BASE _REDUCE_SCATTER_BASE".split())
_NEVER = 1 << 63  # some releases print -1 as an unsigned number


def read_message(line: Line) -> Iterator[Event]:
    """Up to torch 2.1, ranks could write several messages into one line."""
    found = list(_WHO.finditer(line.text))
    ends = [*(who.start() for who in found[1:]), len(line.text)]
    is_repeat = "terminated with exception" in line.text
    group = ""
    for who, end in zip(found, ends, strict=False):
        # `PG 1` is counted within each process, so it may be another group on another rank.
        own = (
            who["name"]
            or who["name2"]
            or (who["id"] if who["id"] in (None, DEFAULT_GROUP) else f"#{who['id']}")
        )
        group = own or (group if is_repeat else "")
        group_rank = int(who["rank"] or who["rank2"])
        for event in _events_in(line, line.text[who.end() : end]):
            event = event if event.is_hearsay else event.changed(group=group, group_rank=group_rank)
            yield event._replace(is_repeat=event.is_repeat or is_repeat)
    if not found:
        yield from _events_in(line, line.text)
    yield from errors.absences(line.speaker, line.quote, line.text)


def _events_in(line: Line, text: str) -> Iterator[Event]:
    speaker, quote = line.speaker, line.quote
    if _TIMED_OUT.search(text):
        yield Event(speaker, _timeout(line, text))
    elif error := _WATCHDOG_ERROR.search(text):
        yield Event(speaker, Failure(quote=quote, raised=Raised("RuntimeError", error[1], ()), is_fatal=True))
    elif counters := _COUNTERS.search(text):
        enqueued, completed = (max(int(n), 0) if int(n) < _NEVER else 0 for n in counters.groups())
        yield Event(speaker, Counters(quote=quote, enqueued=enqueued, completed=completed))
        if work := _AT_WORK.search(text):
            yield Event(
                speaker, Wait(quote=quote, ending="none", seq=int(work[1]), backend="nccl"), is_repeat=True
            )
    elif _HEARTBEAT.search(text):
        yield Event(speaker, StuckWatchdog(quote=quote))
    elif (wait := errors.wait_in(quote, text)) and (wait.ending != "timeout" or "/gloo/" in text):
        yield Event(speaker, wait)
    elif "NCCL error: " in text:
        yield Event(speaker, Wait(quote=quote, ending="error", backend="nccl"))
    if _ABORT.search(text):
        yield Event(speaker, Abort(quote=quote), is_repeat=True)
    if signal := _SIGNAL_FROM.search(text):
        sender = Wait(quote=quote, ending="none", backend="nccl", rank=int(signal[1]) if signal[1] else None)
        if signal[1] or speaker.rank is not None:
            event = Event(speaker, sender, is_hearsay=True, is_repeat=True)
            yield event if signal[1] else event.changed(rank=speaker.rank)


def _timeout(line: Line, text: str) -> Wait:
    work = _WORK.search(text)
    if work is None:  # ProcessGroupNCCL2 does not say which call, and a line may be cut
        return Wait(quote=line.quote, ending="timeout", backend="nccl")
    op, fewer, more = work["op"], *sorted((int(work["in"] or 0), int(work["out"] or 0)))
    return Wait(
        quote=line.quote,
        ending="timeout",
        op=op,
        seq=int(work["seq"]) if work["seq"] else None,
        size=work["in"] if op in _SAME_SIZE and work["in"] else "",
        group_size=more // fewer if op in _SHARDED and fewer and more % fewer == 0 else 0,
        backend="nccl",
    )


class DesyncReader:
    """The report of TORCH_NCCL_DESYNC_DEBUG, which follows a rank's timeout and numbers the ranks of its group."""

    def __init__(self) -> None:
        self._seq: int | None = None
        self._seen: set[tuple[str, str]] = set()  # every rank prints the same report

    def read(self, line: Line, timeout: Event | None) -> list[Event] | None:
        """None if the line is no part of such a report."""
        found = _DESYNC.search(line.text) if timeout and line.text.startswith((" ", "\t")) else None
        if found is None or timeout is None:
            return None
        if found["seq"]:
            self._seq = int(found["seq"])
            return []
        group, key = timeout.message.group, (timeout.message.group, f"{self._seq}{found[0]}")
        if key in self._seen:
            return []
        self._seen.add(key)
        message = (
            Wait(quote=line.quote, ending="none", op=found["op"], seq=self._seq, group=group, backend="nccl")
            if found["op"]
            else Absence(quote=line.quote, group=group)
        )
        event = Event(timeout.speaker, message, is_hearsay=True)
        return [event.changed(group_rank=int(rank)) for rank in re.findall(r"\d{1,6}", found["ranks"])]
