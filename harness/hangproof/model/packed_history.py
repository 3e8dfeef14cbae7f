"""A History for a stored run of many ranks, which makes a Call only when somebody looks at it.

Making millions of calls takes longer than judging them, and the judge looks at few: those of two ranks, and those
of all ranks at a few sequence numbers. So stretches of ordinary calls stay packed. Nothing is left out: `paired` and
`RankLog.calls` give what those of a plain History would.

To compare ranks without unpacking, each packed call has a *specimen*: one Call, of no rank, that stands for all the
accepted calls with its operation, count, site and number of forward passes.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import (
    Callable,
    Collection,
    Container,
    Iterator,
    KeysView,
    Mapping,
    MutableMapping,
    Sequence,
)
from dataclasses import dataclass, field
from itertools import chain, filterfalse, islice, takewhile
from typing import NamedTuple

from hangproof.model.history import KEPT_CALLS, Call, Calls, CallSite, History, unfinished
from hangproof.model.operations import FORMING_OPS, P2P_OPS, STORE_WAIT, UNKNOWN, Group, Operation


class OutOfOrder(Exception):
    """A rank's calls are not numbered in the order of its ledger, as when threads race. That needs a plain History."""


class Share(NamedTuple):
    """The calls of a stretch that are on one group."""

    first: int  # the sequence number of the first. The others follow without a gap
    indexes: Sequence[int]  # in the stretch


@dataclass(slots=True, eq=False)
class Stretch:
    """Consecutive calls of one rank."""

    specimens: list[Call]  # one for each call
    distinct: Collection[Call]  # the same, without repeats
    shares: dict[Group, Share]
    unpack: Callable[[int], Call]
    made: dict[int, Call] = field(
        default_factory=dict
    )  # calls are compared by identity, so each is made once

    def __len__(self) -> int:
        return len(self.specimens)

    def shortened(self, length: int) -> Stretch:
        kept = self.specimens[:length]
        lost = set(self.specimens[length:])
        for specimen in kept:  # in a loop, the first turn has them all
            lost.discard(specimen)
            if not lost:
                break
        distinct = [specimen for specimen in self.distinct if specimen not in lost]
        return Stretch(kept, distinct, self.shares, self.unpack, self.made)

    def call(self, index: int) -> Call:
        if index not in self.made:
            self.made[index] = self.unpack(index)
        return self.made[index]


class PackedCalls:
    """One rank's latest calls. It stands in for a deque."""

    maxlen = 2 * KEPT_CALLS

    def __init__(self) -> None:
        self._parts: list[Call | Stretch] = []
        self._length = 0  # of those that have not been pushed out
        self._pushed_out = 0

    def append(self, part: Call | Stretch) -> None:
        self._parts.append(part)
        length = self._length + (len(part) if isinstance(part, Stretch) else 1)
        self._length = min(length, self.maxlen)
        self._pushed_out += length - self._length

    def remove(self, call: Call) -> None:
        if self[-1] is not call:
            raise OutOfOrder
        self._drop_latest(1)

    def without_latest(self, count: int) -> PackedCalls:
        copy = PackedCalls()
        copy._parts, copy._length, copy._pushed_out = list(self._parts), self._length, self._pushed_out
        copy._drop_latest(count)
        return copy

    def _drop_latest(self, count: int) -> None:
        self._length -= count
        while count > 0:
            last = self._parts.pop()
            count -= len(last) if isinstance(last, Stretch) else 1
            if count < 0 and isinstance(last, Stretch):
                self._parts.append(last.shortened(-count))

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Call]:
        return self.after(0)

    def after(self, count: int) -> Iterator[Call]:
        """Those that are not among the first `count` that were ever added."""
        for part, start in self._kept(count):
            yield from map(part.call, range(start, len(part))) if isinstance(part, Stretch) else (part,)

    def __reversed__(self) -> Iterator[Call]:
        parts = (
            map(part.call, reversed(range(len(part)))) if isinstance(part, Stretch) else (part,)
            for part in reversed(self._parts)
        )
        return islice(chain.from_iterable(parts), self._length)

    def __contains__(self, call: object) -> bool:
        return any(each is call for each in reversed(self))

    def __getitem__(self, index: int) -> Call:
        if not -self._length <= index < self._length:
            raise IndexError(index)
        return next(islice(self, index, None) if index >= 0 else islice(reversed(self), -index - 1, None))

    def specimens(self) -> Iterator[Call]:
        for part, start in self._kept():
            if isinstance(part, Stretch):
                yield from dict.fromkeys(part.specimens[start:]) if start else part.distinct
            else:
                yield part

    def classify(self, kind_of: Callable[[Call], int]) -> tuple[int, ...]:
        """The kind of each call that was ever added. Each specimen is asked about as it first appears."""
        kinds: list[int] = []
        for part in self._parts:
            if isinstance(part, Stretch):
                known = {specimen: kind_of(specimen) for specimen in part.distinct}
                kinds += map(known.__getitem__, part.specimens)
            else:
                kinds.append(kind_of(part))
        return tuple(kinds)

    def skipping_to(self, starts: Mapping[Group, int]) -> Iterator[Call]:
        """In order, but for packed collectives that are numbered below their group's start."""
        for part, start in self._kept():
            if isinstance(part, Stretch):
                skips = ((share, max(starts.get(g, 0) - share.first, 0)) for g, share in part.shares.items())
                firsts = (share.indexes[skip] for share, skip in skips if skip < len(share.indexes))
                yield from map(part.call, range(max(start, min(firsts, default=len(part))), len(part)))
            else:
                yield part

    def _kept(self, skipped: int = 0) -> Iterator[tuple[Call | Stretch, int]]:
        """The parts, each with the number of its calls that have been pushed out, or skipped."""
        to_skip = max(self._pushed_out, skipped)
        for part in self._parts:
            length = len(part) if isinstance(part, Stretch) else 1
            if to_skip < length:
                yield part, to_skip
            to_skip = max(to_skip - length, 0)


class Column:
    """One rank's calls on one group."""

    __slots__ = ("_packed", "entries", "first")

    def __init__(self) -> None:
        self.first = 0  # the sequence number of the first entry
        self.entries: list[Call] = []  # a call, or its specimen
        self._packed: list[tuple[Share, Stretch]] = []

    @property
    def numbers(self) -> range:
        return range(self.first, self.first + len(self.entries))

    def extend(self, first: int, entries: Sequence[Call]) -> None:
        if not self.entries:
            self.first, self._packed = first, []
        if first != self.first + len(self.entries):
            raise OutOfOrder
        self.entries += entries

    def extend_packed(self, stretch: Stretch, share: Share) -> None:
        specimens, is_whole = stretch.specimens, len(share.indexes) == len(stretch)
        self.extend(share.first, specimens if is_whole else [specimens[index] for index in share.indexes])
        self._packed.append((share, stretch))

    def call(self, seq: int) -> Call:
        entry = self.entries[seq - self.first]
        if entry.rank != UNKNOWN:
            return entry
        share, stretch = self._packed[bisect_right(self._packed, seq, key=lambda pair: pair[0].first) - 1]
        return stretch.call(share.indexes[seq - share.first])


class Row(MutableMapping[int, Call]):
    """A group's calls with one sequence number, by rank. A change unpacks them all."""

    __slots__ = ("_columns", "_seq", "_unpacked")

    def __init__(self, columns: dict[int, Column], seq: int) -> None:
        self._columns, self._seq = columns, seq
        self._unpacked: dict[int, Call] | None = None

    @property
    def is_packed(self) -> bool:
        return self._unpacked is None

    def __contains__(self, rank: object) -> bool:
        if self._unpacked is not None:
            return rank in self._unpacked
        column = self._columns.get(rank) if isinstance(rank, int) else None
        return column is not None and 0 <= self._seq - column.first < len(column.entries)

    def __getitem__(self, rank: int) -> Call:
        if rank not in self:
            raise KeyError(rank)
        return self._columns[rank].call(self._seq) if self._unpacked is None else self._unpacked[rank]

    def __setitem__(self, rank: int, call: Call) -> None:
        self._unpack()[rank] = call

    def __delitem__(self, rank: int) -> None:
        del self._unpack()[rank]

    def __iter__(self) -> Iterator[int]:
        return iter(self.entries())

    def __len__(self) -> int:
        return len(self.entries())

    def __bool__(self) -> bool:
        return any(map(self.__contains__, self._columns))

    def keys(self) -> KeysView[int]:
        return self.entries().keys()

    def entries(self) -> dict[int, Call]:
        """Each rank's call, or its specimen."""
        if self._unpacked is not None:
            return self._unpacked
        seq = self._seq
        return {
            rank: column.entries[seq - column.first]
            for rank, column in self._columns.items()
            if 0 <= seq - column.first < len(column.entries)
        }

    def _unpack(self) -> dict[int, Call]:
        if self._unpacked is None:
            self._unpacked = dict(self)
        return self._unpacked


@dataclass
class PackedHistory(History):
    """Its logs have PackedCalls, and each is filled before the next. Adding to it may raise OutOfOrder."""

    columns: dict[Group, dict[int, Column]] = field(default_factory=dict)  # by rank
    _specimens: dict[tuple[int, int, int, int], Call] = field(default_factory=dict)
    _last_reached: dict[Group, range] = field(default_factory=dict)

    def specimen(self, operation: Operation, count: int, site: CallSite, forwards: int) -> Call:
        key = (id(operation), count, id(site), forwards)  # ranks share these objects, which are slow to hash
        if key not in self._specimens:
            self._specimens[key] = Call(UNKNOWN, operation, UNKNOWN, count, site, forwards=forwards)
        return self._specimens[key]

    def add_stretch(self, rank: int, stretch: Stretch) -> None:
        """As `add`, for each of its calls. Those that have not been unpacked yet must be accepted ones."""
        log = self.ranks[rank]
        assert isinstance(log.calls, PackedCalls)
        log.calls.append(stretch)
        log.has_queued |= any(specimen.group.queues for specimen in stretch.distinct)
        uncounted = (each for each in stretch.distinct if each.op in FORMING_OPS or each.op == STORE_WAIT)
        log.collectives += len(stretch) - sum(map(stretch.specimens.count, uncounted))
        for group, share in stretch.shares.items():
            column = self._column(group, rank)
            column.extend_packed(stretch, share)
            self._reach(group, rank, range(share.first, column.numbers.stop))
        for call in stretch.made.values():
            if call.is_collective:
                column = self._column(call.group, rank)
                column.entries[call.seq - column.first] = call
        if messages := {specimen for specimen in stretch.distinct if specimen.op in P2P_OPS}:
            for index in (index for index, specimen in enumerate(stretch.specimens) if specimen in messages):
                self._pair(stretch.call(index))

    def adder(self, rank: int, operation: Operation) -> Callable[[Call], None]:
        if not operation.is_collective:
            return super().adder(rank, operation)
        log, group = self.ranks[rank], operation.group
        log.has_queued |= group.queues
        column, counts = self._column(group, rank), operation.op not in FORMING_OPS
        columns, paired, next_seq = self.columns[group], self.paired[group], self.next_seq[group]

        def add_collective(call: Call) -> None:
            log.calls.append(call)
            log.collectives += counts
            column.extend(call.seq, (call,))
            if call.seq not in paired:
                paired[call.seq] = Row(columns, call.seq)
            next_seq[rank] = call.seq + 1

        return add_collective

    def specimens_at(self, group: Group, seq: int) -> Mapping[int, Call]:
        calls = super().specimens_at(group, seq)
        return calls.entries() if isinstance(calls, Row) else calls

    def known_to_match(self, group: Group, members: Collection[int], start: int) -> Container[int]:
        columns, paired = self.columns[group], self.paired[group]
        if not columns.keys() >= set(members):
            return ()
        start = max([start, *(column.first for column in columns.values())])
        rows = zip(*(column.entries[start - column.first :] for column in columns.values()), strict=False)
        alike = (
            seq
            for seq, row in enumerate(rows, start)
            if row.count(row[0]) == len(row) and row[0].rank == UNKNOWN
        )
        return {seq for seq in alike if isinstance(row := paired.get(seq), Row) and row.is_packed}

    def split(self, rank: int, number: int) -> tuple[Calls, list[Call]]:
        calls = self.ranks[rank].calls
        if not isinstance(calls, PackedCalls):
            return super().split(rank, number)
        later = list(takewhile(lambda call: call.number > number, reversed(calls)))
        return calls.without_latest(len(later)), later[::-1]

    def specimens_of(self, rank: int) -> Iterator[Call]:
        calls = self.ranks[rank].calls
        return calls.specimens() if isinstance(calls, PackedCalls) else iter(calls)

    def unfinished_calls(self, rank: int, starts: Mapping[Group, int]) -> Iterator[Call]:
        calls = self.ranks[rank].calls
        return unfinished(calls.skipping_to(starts) if isinstance(calls, PackedCalls) else calls)

    def _unpair(self, call: Call) -> None:
        column = self._column(call.group, call.rank)
        if call.seq not in column.numbers[-1:]:
            raise OutOfOrder
        column.entries.pop()

    def _column(self, group: Group, rank: int) -> Column:
        if group not in self.columns:
            self.columns[group], self.paired[group] = {}, {}
            self.next_seq.setdefault(group, {})
        return self.columns[group].setdefault(rank, Column())

    def _reach(self, group: Group, rank: int, numbers: range) -> None:
        columns, paired = self.columns[group], self.paired[group]
        if numbers != self._last_reached.get(group):  # most ranks have the same
            for seq in filterfalse(paired.__contains__, numbers):
                paired[seq] = Row(columns, seq)
            self._last_reached[group] = numbers
        self.next_seq[group][rank] = numbers.stop
