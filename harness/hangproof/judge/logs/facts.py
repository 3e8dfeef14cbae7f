"""The questions that every rule asks of a log, and how a rule gives its answer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, TypeVar

from hangproof.judge.places import Candidate, places_of
from hangproof.model import logs
from hangproof.model.causes import Cause, InLog
from hangproof.model.findings import Finding
from hangproof.model.frames import Stack, innermost_user_frame, user_frames
from hangproof.model.logs import Cited, Exit, Gap, JobLog, Message, Ranks, Stop, Wait, Waiting
from hangproof.model.verdict import Outcome

Kind = TypeVar("Kind", bound=Message)
NO_RANK = -1  # of a line whose rank is not known
# How a rank exits once it has printed an error, which may be about a peer: Python's status, and SIGABRT.
AFTER_AN_ERROR = (1, -6, 134)
_MOST_SETS = 6


class Facts:
    def __init__(self, log: JobLog) -> None:
        self.log = log
        self._by_kind: dict[type, list[Any]] = {}
        for message in log.messages:
            self._by_kind.setdefault(type(message), []).append(message)

    def all(self, kind: type[Kind]) -> list[Kind]:
        return self._by_kind.get(kind, [])

    @cached_property
    def first_waits(self) -> list[Wait]:
        """The first of each file."""
        ordered = sorted(self.log.waits, key=lambda wait: -wait.quote.line)
        return list({wait.quote.file: wait for wait in ordered}.values())

    @cached_property
    def wait_of(self) -> dict[int, Wait]:
        """Each rank's first wait."""
        return {wait.rank: wait for wait in reversed(self.log.waits) if wait.rank is not None}

    @cached_property
    def exit_of(self) -> dict[int, Exit]:
        return {each.rank: each for each in self.all(Exit) if each.rank is not None}

    @cached_property
    def first_exit(self) -> list[Exit]:
        return self.all(Exit)[:1]

    @cached_property
    def stops(self) -> list[Stop]:
        return self.all(Stop)[:1]

    @cached_property
    def unseen(self) -> Ranks:
        """The ranks that report no wait."""
        return tuple(rank for rank in range(self.log.world_size) if rank not in self.wait_of)

    @cached_property
    def by_group(self) -> dict[str, list[Wait]]:
        """The waits on each group. A name that turns out to stand for several groups is left out."""
        groups: dict[str, list[Wait]] = {}
        for wait in self.log.waits:
            groups.setdefault(wait.group, []).append(wait)
        places = {
            name: [w.group_rank for w in waits if w.group_rank is not None] for name, waits in groups.items()
        }
        return {name: waits for name, waits in groups.items() if len(set(places[name])) == len(places[name])}

    @cached_property
    def is_whole(self) -> bool:
        """Whether nothing shows that lines are missing, and every wait has its rank."""
        return not self.all(Gap) and all(wait.rank is not None for wait in self.log.waits)

    @cached_property
    def has_every_rank(self) -> bool:
        """Whether the job has no ranks but those that the log shows. The highest may have been cut away."""
        return self.log.is_size_known or not self.all(Gap)

    def would_have_heard(self, rank: int) -> bool:
        """Whether a wait of this rank's would be in the log."""
        own = self.exit_of.get(rank)
        return self.is_whole and rank in self.log.covered and not (own and own.status in AFTER_AN_ERROR)

    def size_of(self, waits: Sequence[Wait], is_smaller: bool = False) -> int:
        """How many members the group of these waits has: all the ranks, unless it is known to be smaller."""
        if stated := max(wait.group_size for wait in waits):
            return stated
        size = self.log.world_size
        if not is_smaller and all(wait.group_rank in (None, wait.rank) for wait in waits):
            return size
        least = max(wait.group_rank or 0 for wait in waits) + 1
        return next((n for n in range(max(least, 2), size) if size % n == 0), size)


def ranks_of(messages: Iterable[Message]) -> Ranks:
    return tuple(sorted({message.rank for message in messages if message.rank is not None}))


def in_sets(waits: Iterable[Wait]) -> tuple[Waiting, ...]:
    """The waits by their call, the largest set first. One that says only part of its call joins a like one."""
    sets: dict[tuple[object, ...], list[Wait]] = {}
    for wait in sorted(waits, key=lambda wait: (not wait.op, not wait.size, wait.ending != "timeout")):
        line = innermost_user_frame(wait.stack) if wait.seq is None else None
        key: tuple[object, ...] = (wait.group, wait.seq, wait.op, wait.size, line)
        if key not in sets and not wait.size and (wait.op or wait.seq is not None):
            key = next(
                (
                    k
                    for k in islice(sets, _MOST_SETS)
                    if _may_be(wait, sets[k][0]) and k[-1] == (line or k[-1])
                ),
                key,
            )
        sets.setdefault(key, []).append(wait)
    waiting = (Waiting(ranks_of(alike), alike[0]) for alike in sets.values())
    return tuple(sorted(waiting, key=lambda each: -len(each.ranks)))


def _may_be(wait: Wait, other: Wait) -> bool:
    return wait.group in ("", other.group) and wait.seq in (None, other.seq) and wait.op in ("", other.op)


def cite(*messages: Message) -> tuple[Cited, ...]:
    return tuple(Cited(ranks_of([message]), message.quote) for message in messages[:_MOST_SETS])


def cite_waits(waiting: Sequence[Waiting]) -> tuple[Cited, ...]:
    return tuple(Cited(each.ranks, each.wait.quote) for each in waiting[:_MOST_SETS])


def lines_in(rank: int | None, stack: Stack) -> list[Candidate]:
    """The user's lines in a stack, the innermost first."""
    return [(NO_RANK if rank is None else rank, frame) for frame in reversed(user_frames(stack))]


def lines_of(waiting: Sequence[Waiting]) -> list[Candidate]:
    return [line for each in waiting for line in lines_in(each.wait.rank, each.wait.stack)[:1]]


def finding(
    outcome: Outcome,
    cause: Cause,
    found: logs.Found,
    culprits: Ranks = (),
    lines: Iterable[Candidate] = (),
    *,
    is_observed: bool = False,
    is_certain: bool = False,
) -> Finding:
    return Finding(outcome, InLog(cause, found, is_observed), is_certain, culprits, places_of(lines))
