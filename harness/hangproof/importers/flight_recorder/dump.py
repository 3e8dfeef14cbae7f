"""One rank's dump: its latest entries, its groups, and their counters."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from hangproof.importers.flight_recorder import batches
from hangproof.importers.flight_recorder.entry import Entry, EntryParser, as_list, as_number, as_text
from hangproof.importers.flight_recorder.plain_data import Unreadable, is_json
from hangproof.importers.flight_recorder.shortening import shortened

MAX_RANKS = 4096
MAX_ENTRIES_OF_ONE = 10_000
FORMAT = (2, 10)  # torch raises the first number when it changes a field, and the second when it adds one
_FINISHED_FIRST = 4  # this many finished entries in a row show where the queue of unfinished ones starts


class Counters(NamedTuple):
    """The numbers of a group's latest calls. Messages have their own numbers, and set the same counters."""

    enqueued: int
    completed: int


@dataclass
class Dump:
    entries: list[Entry]
    lost: int  # earlier calls that the ring buffer had overwritten
    unread: int  # earlier calls that were passed over, to bound the time and the memory
    members: dict[str, tuple[int, ...]]  # by group; gloo names none
    counters: dict[int, Counters]  # by the group's `creation`
    newer_version: str  # of the format, if it may have fields that are not known here
    has_frames: bool
    is_pickle: bool
    omits_finished: bool  # it was written with `onlyActive`
    last_omitted: int  # the record number of the latest call that is seen to be left out, or -1

    def keep_latest(self, count: int) -> None:
        self.unread += max(len(self.entries) - count, 0)
        del self.entries[:-count]


class Parser:
    """Keeps the `share` latest entries of each dump, or more if unfinished calls go further back."""

    def __init__(self, load: Callable[[bytes], Any], share: int) -> None:
        self._load = load
        self._counts = sorted({min(n, MAX_ENTRIES_OF_ONE) for n in (share, 4 * share, MAX_ENTRIES_OF_ONE)})
        self._entries = EntryParser()
        self._members: dict[str, tuple[int, ...]] = {}

    def parse(self, data: bytes) -> Dump:
        whole = None
        for count in self._counts:
            content = whole
            if whole is None and (short := shortened(data, count)) is not data:
                with contextlib.suppress(Unreadable):
                    content = self._load(short)
            if content is None:
                content = whole = self._load(data)
            if not isinstance(content, dict) or not {"entries", "pg_config"} & content.keys():
                raise Unreadable("is no Flight Recorder dump")
            try:
                dump = self._dump(content, count, not is_json(data))
            except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
                raise Unreadable("is damaged: a field is missing, or is not what torch writes") from None
            if not dump.unread or not any(entry.is_open for entry in dump.entries[:_FINISHED_FIRST]):
                break
        return dump

    def _dump(self, content: dict[str, Any], count: int, is_pickle: bool) -> Dump:
        version = as_text(content["version"])[:20]
        major, minor = map(int, version.split(".")[:2])
        if major != FORMAT[0]:
            age = "a newer" if major > FORMAT[0] else "an older"
            raise Unreadable(f"has {age} format, {version}; this hangproof reads {FORMAT[0]}.x")
        everything = as_list(content.get("entries", []))  # JSON leaves an empty list out
        latest = everything[-count:]
        entries, counters = self._entries.parse(latest), _counters(content.get("pg_status"))
        lost = as_number(everything[0]["record_id"]) if everything else 0
        unread = max(len(everything) - count, entries[0].record - lost, 0) if entries else 0
        gaps = [b.record - 1 for a, b in itertools.pairwise(entries) if b.record > a.record + 1]
        if omits_finished := _omits_finished(entries, counters):
            idle = {group for group, (enqueued, completed) in counters.items() if enqueued == completed}
            entries = batches.without_finished_parts(entries, idle)
        entries = batches.merged(entries)
        if unread and all(entry.get("retired") for entry in latest):
            entries[:0] = self._unfinished(everything[-MAX_ENTRIES_OF_ONE:-count])
        configs = content.get("pg_config") or {}
        return Dump(
            entries,
            lost,
            unread,
            {as_text(name): self._ranks(config["ranks"]) for name, config in configs.items()},
            counters,
            version if minor > FORMAT[1] else "",
            any(entry.get("frames") for entry in latest),
            is_pickle,
            omits_finished,
            max(gaps, default=-1),
        )

    def _unfinished(self, older: list[Any]) -> list[Entry]:
        """A rank that seems idle may be waiting for a message that it asked for long ago."""
        places = {at + n for at, entry in enumerate(older) if not entry.get("retired") for n in (0, 1)}
        entries = self._entries.parse([older[at] for at in sorted(places) if at < len(older)])
        return [entry for entry in batches.merged(entries) if entry.is_open]

    def _ranks(self, listed: object) -> tuple[int, ...]:
        if not isinstance(listed, str):
            raise TypeError
        if listed not in self._members:
            ranks = tuple(map(int, re.findall(r"\d+", listed)))
            if len(ranks) > MAX_RANKS or max(ranks, default=0) >= MAX_RANKS:
                raise Unreadable(f"is of a job with more than {MAX_RANKS:,} ranks")
            self._members[listed] = tuple(dict.fromkeys(ranks))
        return self._members[listed]


def _counters(status: Any) -> dict[int, Counters]:
    """JSON has them as strings. A dump can be judged without them."""
    try:
        return {
            int(group): Counters(int(own["last_enqueued_collective"]), int(own["last_completed_collective"]))
            for group, own in status.items()
        }
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        return {}


def _omits_finished(entries: list[Entry], counters: dict[int, Counters]) -> bool:
    """Whether calls have finished, and yet the dump has none."""
    if not all(entry.is_open for entry in entries):
        return False
    has_gaps = bool(entries) and entries[-1].record >= len(entries)
    return has_gaps or any(own.completed > 0 for own in counters.values())
