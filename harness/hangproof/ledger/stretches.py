"""Read a stretch of routine records a column at a time, and leave its calls packed.

Routine records are the main thread's calls, its waits for them, and the events of its training loop. Whatever else
a ledger has, and whatever looks wrong, is left to the reader's own loop. tests/ledger/test_packed.py compares the two.
"""

from __future__ import annotations

import functools
import re
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import compress, pairwise
from operator import itemgetter
from struct import Struct, calcsize
from typing import Any, NamedTuple

from hangproof.ledger import ring
from hangproof.ledger.records import (
    ACCEPTED,
    CALLED,
    DROPPED,
    EPOCH,
    FORWARD,
    HELD,
    LOADER,
    RECORD,
    RETURNED,
    STEP,
    WAITING,
)
from hangproof.model.history import Call, CallSite, State
from hangproof.model.operations import Group, Operation
from hangproof.model.packed_history import PackedHistory, Share, Stretch

SHORTEST = 64  # records. Fewer are quicker to read one by one
_SIZE = RECORD.size
_THREAD_AT, _SITE_AT, _DETAIL_AT, _INDEX_AT, _COUNT_AT = 10, 12, 16, 20, 28
_STATES = {ACCEPTED: State.ACCEPTED, RETURNED: State.DONE, DROPPED: State.DROPPED}
_ABOUT_A_CALL = (*_STATES, WAITING, HELD)
_ROUTINE = bytes((CALLED, *_ABOUT_A_CALL, FORWARD, LOADER, STEP, EPOCH))
_IS_ABOUT_A_CALL = bytes(kind in _ABOUT_A_CALL for kind in range(256))  # for `bytes.translate`


def find(data: bytes) -> Iterator[slice]:
    """The bytes of each long stretch of routine records."""
    kinds = ring.kinds(data)
    if not ring.is_zero(data, _THREAD_AT, 2):
        threads = ring.column(data, _THREAD_AT, "H")
        kinds = bytes(0 if thread else kind for kind, thread in zip(kinds, threads, strict=True))
    for match in re.finditer(b"[%s]+" % re.escape(_ROUTINE), kinds):
        if match.end() - match.start() >= SHORTEST:
            yield slice(match.start() * _SIZE, match.end() * _SIZE)


@dataclass
class Outline:
    """What the order of a stretch's records says. Most ranks have the same, so it is worked out once.

    A *place* counts records from the start of the stretch. The first group of lists has an entry for each call.
    """

    places: array[int] = field(default_factory=lambda: array("i"))
    states: list[State] = field(default_factory=list)
    held: array[int] = field(default_factory=lambda: array("i"))  # the place of its first HELD, or 0
    forwards: list[int] = field(default_factory=lambda: [0])  # with one more, for those after the last call
    loaders: list[int] = field(default_factory=lambda: [0])

    steps: array[int] = field(default_factory=lambda: array("i"))  # the places of such records
    epochs: array[int] = field(default_factory=lambda: array("i"))
    waits: array[int] = field(default_factory=lambda: array("i"))
    unaccepted: list[int] = field(default_factory=list)  # the indexes of such calls, which have no specimen
    # The places of the records that the reader has to see: those that are about a call before the stretch, and
    # those about the last calls to be waited for, which say what wait is open at its end.
    left_over: list[int] = field(default_factory=list)
    last_pattern: _Pattern | None = None  # that of the latest stretch with this outline

    @property
    def events(self) -> int:
        """How many the training loop had."""
        return sum(self.forwards) + sum(self.loaders) + len(self.steps) + len(self.epochs)


@functools.lru_cache(maxsize=128)
def _outline_from(first: int, kinds: bytes, indexes: bytes) -> Outline | None:
    """Many ranks have the very same record numbers. More have them from another start, and share `_outline`."""
    numbers = compress(array("q", indexes), kinds.translate(_IS_ABOUT_A_CALL))
    return _outline(kinds, tuple([number - first for number in numbers]))


@functools.lru_cache(maxsize=64)
def _outline(kinds: bytes, targets: tuple[int, ...]) -> Outline | None:
    """`targets` has the place of the call for each record that is about one. None if they make no sense."""
    found, index_at, next_target = Outline(), dict[int, int](), iter(targets).__next__
    waited: set[int] = set()  # by the last wait that returned, and by those since
    for place, kind in enumerate(kinds):
        if kind == CALLED:
            index_at[place] = len(index_at)
            found.states.append(State.CALLED)
            found.held.append(0)
            found.forwards.append(0)
            found.loaders.append(0)
        elif kind == FORWARD:
            found.forwards[-1] += 1
        elif kind == LOADER:
            found.loaders[-1] += 1
        elif kind in (STEP, EPOCH):
            (found.steps if kind == STEP else found.epochs).append(place)
        elif (index := index_at.get(target := next_target())) is None:
            if target >= 0:
                return None
            found.left_over.append(place)
            if kind == WAITING:
                found.waits.append(place)
        elif kind == HELD:
            found.held[index] = found.held[index] or place
        elif kind == WAITING:
            found.waits.append(place)
            waited.add(target)
        else:
            found.states[index] = _STATES[kind]
            if kind == RETURNED:
                waited = {target}
    found.places.extend(index_at)
    found.unaccepted = [index for index, state in enumerate(found.states) if state is State.CALLED]
    about = compress(range(len(kinds)), kinds.translate(_IS_ABOUT_A_CALL))
    found.left_over = sorted([*found.left_over, *compress(about, map(waited.__contains__, targets))])
    return found if index_at else None


@functools.lru_cache(maxsize=64)
def _shares(groups: tuple[int, ...], numbers: bytes) -> dict[int, Share] | None:
    """Sort calls by the index of their group, which is -1 for none. None if their sequence numbers have gaps."""
    indexes: dict[int, list[int]] = {group: [] for group in dict.fromkeys(groups)}
    for index, group in enumerate(groups):
        indexes[group].append(index)
    indexes.pop(-1, None)
    seqs = array("q", numbers)
    for own in indexes.values():
        if [seqs[index] for index in own] != list(range(seqs[own[0]], seqs[own[0]] + len(own))):
            return None
    return {group: Share(seqs[own[0]], array("i", own)) for group, own in indexes.items()}


@dataclass
class Packed:
    """One rank's stretch, and what is needed to make its calls."""

    rank: int
    first: int  # the number of its first record
    outline: Outline
    called: bytes  # its CALLED records
    steps: list[int]  # the count as the stretch begins, and after each record that sets it
    epochs: list[int]
    specimens: list[Call]

    def unpack(self, index: int) -> Call:
        outline, like = self.outline, self.specimens[index]
        number, _, _, _, _, seq, count, time, _ = RECORD.unpack_from(self.called, index * _SIZE)
        place, held = outline.places[index], outline.held[index]
        return Call(
            self.rank, like.operation, seq, count, like.site, 0, time,
            self.steps[bisect_left(outline.steps, place)], self.epochs[bisect_left(outline.epochs, place)],
            like.forwards, outline.loaders[index], None, outline.states[index], None, number,
            held and self.first + held,
        )  # fmt: skip

    def index_of(self, number: int) -> int | None:
        """That of the call with this record number, if it is one of these."""
        places = self.outline.places
        index = bisect_left(places, number - self.first)
        return index if index < len(places) and places[index] == number - self.first else None


def pack(
    data: bytes,
    history: PackedHistory,
    rank: int,
    defined: tuple[Mapping[int, CallSite], Mapping[int, Operation]],
    step: int,
    epoch: int,
) -> tuple[Packed, Stretch] | None:
    """Pack routine records, without adding them to the history. None if they have to be read one by one."""
    sites, operations = defined
    first, kinds = ring.first_number(data), ring.kinds(data)
    outline = _outline_from(first, kinds, ring.column(data, _INDEX_AT, "q").tobytes())
    if outline is None or len(outline.places) < 2:  # an `itemgetter` of one gives no tuple
        return None
    if not sites.keys() >= set(_picked(data, outline.waits, _SITE_AT, "I")) - {0}:
        return None

    called = b"".join(_picked(data, outline.places, 0, f"{_SIZE}s"))
    operation_ids = ring.column(called, _DETAIL_AT, "I")
    counts, site_ids = ring.column(called, _COUNT_AT, "q"), _picked(data, outline.places, _SITE_AT, "I")
    pattern = _pattern_of(outline, operation_ids, counts, site_ids)
    try:
        used = {operation_ids[at]: operations[operation_ids[at]] for at in pattern.firsts}
        distinct = {
            at: history.specimen(
                used[operation_ids[at]], counts[at], sites[site_ids[at]], outline.forwards[at]
            )
            for at in pattern.firsts
        }
    except KeyError:
        return None
    specimens = list(pattern.pick_firsts(distinct))

    shares = _by_group(used, operation_ids.tobytes(), ring.column(called, _INDEX_AT, "q").tobytes())
    if shares is None:
        return None
    steps = [step, *_picked(data, outline.steps, _COUNT_AT, "q")]
    epochs = [epoch, *_picked(data, outline.epochs, _COUNT_AT, "q")]
    packed = Packed(rank, first, outline, called, steps, epochs, specimens)
    return packed, Stretch(specimens, list(dict.fromkeys(distinct.values())), shares, packed.unpack)


class _Pattern(NamedTuple):
    """Which calls of a stretch have the same specimen."""

    operation_ids: array[int]
    counts: array[int]
    firsts: list[int]  # the index of the first call with each specimen
    pick_firsts: Callable[[Any], tuple[Any, ...]]  # for each call, the item at the index of its first


def _pattern_of(
    outline: Outline, operation_ids: array[int], counts: array[int], site_ids: tuple[int, ...]
) -> _Pattern:
    """Most ranks have that of the rank before. They number their sites differently, so it is checked, not looked up."""
    last = outline.last_pattern
    is_alike = last and (last.operation_ids, last.counts) == (operation_ids, counts)
    if last and is_alike and last.pick_firsts(site_ids) == site_ids:
        return last
    keys = zip(operation_ids, counts, site_ids, outline.forwards, strict=False)
    firsts: dict[tuple[int, int, int, int], int] = {}
    pick_firsts = itemgetter(*[firsts.setdefault(key, index) for index, key in enumerate(keys)])
    outline.last_pattern = _Pattern(operation_ids, counts, list(firsts.values()), pick_firsts)
    return outline.last_pattern


def _by_group(used: Mapping[int, Operation], ids: bytes, numbers: bytes) -> dict[Group, Share] | None:
    """`used` has the calls' operations, by id, as they first appear."""
    # Groups are counted as they first appear, so that ranks in different groups of a mesh share the answer.
    groups: dict[Group, int] = {}
    index_of = tuple(
        (key, groups.setdefault(operation.group, len(groups)) if operation.is_collective else -1)
        for key, operation in used.items()
    )
    shares = _shares(_group_indexes(ids, index_of), numbers)
    return None if shares is None else {group: shares[index] for group, index in groups.items()}


@functools.lru_cache(maxsize=64)
def _group_indexes(ids: bytes, index_of: tuple[tuple[int, int], ...]) -> tuple[int, ...]:
    return tuple(map(dict(index_of).__getitem__, array("I", ids)))


def _picked(data: bytes, places: array[int], offset: int, code: str) -> tuple[Any, ...]:
    """One field, or the whole, of the records at these places. `code` is a `struct` format."""
    return _picker(places.tobytes(), offset, code).unpack_from(data)


@functools.lru_cache(maxsize=256)
def _picker(places: bytes, offset: int, code: str) -> Struct:
    size = calcsize(f"<{code}")
    ends = [0, *(place * _SIZE + offset + size for place in array("i", places))]
    return Struct("<" + "".join(f"{end - last - size}x{code}" for last, end in pairwise(ends)))
