"""The disturbances that real clusters and real data produce, at the points that a job has."""

from __future__ import annotations

import itertools
import os
import random
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from hypothesis import strategies as st

from hangproof.faults.kinds import KINDS
from hangproof.model.faults import aim, base_of
from hangproof.model.history import CallSite, History

_HUNTED = {name: kind.hunted for name, kind in KINDS.items() if kind.hunted}
DISTURBANCES = dict(sorted(_HUNTED.items(), key=lambda item: item[1].order))
APART = tuple(name for name, hunted in DISTURBANCES.items() if hunted.apart)
_TRIALS_PER_SLOW_ONE = 60
T = TypeVar("T")


class Place(NamedTuple):
    """One call site of one point."""

    point: str
    where: str
    visits: dict[int, list[int]]  # by rank: the numbers that the point has there


class Candidate(NamedTuple):
    kind: str
    rank: int
    point: str
    nth: int
    size: str = ""

    @property
    def spec(self) -> str:
        return f"{self.kind}:rank={self.rank},{aim(self.point, self.nth)},{self.size}".rstrip(",")


class Target(NamedTuple):
    kind: str
    place: Place


def places_in(history: History) -> list[Place]:
    """List a job's places, in the order in which it reaches them.

    Calls below one line of the user's and one caller in a framework are one place.
    """
    places: dict[object, Place] = {}
    for rank, log in history.ranks.items():
        for site, numbers in log.visits.items():
            key = (site.label, *(frame.identity for frame in site.stack if not frame.library), _caller(site))
            frame = site.user_frame
            where = f"{os.path.basename(frame.file)}:{frame.line}" if frame else "a library"
            visits = places.setdefault(key, Place(site.label, where, {})).visits
            visits[rank] = sorted([*visits.get(rank, []), *numbers])
    return list(places.values())


def targets_in(places: Sequence[Place], kinds: Sequence[str]) -> list[Target]:
    return [
        Target(kind, place)
        for kind, hunted in DISTURBANCES.items()
        for point in hunted.points
        for place in places
        if kind in kinds
        and base_of(place.point) == point
        and "," not in place.point  # a spec could not name it
    ]


def sweep(targets: Sequence[Target], seed: int) -> Iterator[tuple[Target, Candidate]]:
    """Yield every target once. Then the kinds take turns, so that one with many sites crowds no other out."""
    chance = random.Random(seed)
    ways = [[(target, way) for way in _ways(target, chance)] for target in targets]
    firsts = [own[0] for own in ways]
    yield from firsts
    slow = [
        (target, way._replace(size=size))
        for target, way in reversed(firsts)
        if (size := DISTURBANCES[way.kind].slow_size)
    ]
    kinds = [_in_turn([own[1:] for own in ways if own[0][0].kind == kind]) for kind in DISTURBANCES]
    for count, trial in enumerate(_in_turn(kinds), start=1):
        yield trial
        if count % _TRIALS_PER_SLOW_ONE == 0 and slow:
            yield slow.pop(0)
    yield from slow


def _in_turn(queues: Sequence[Iterable[T]]) -> Iterator[T]:
    return (item for turn in itertools.zip_longest(*queues) for item in turn if item is not None)


def combinations(targets: Sequence[Target], max_size: int) -> st.SearchStrategy[list[Candidate]]:
    """A strategy for lists of faults. Hypothesis shrinks them towards fewer and earlier faults."""

    def at(target: Target) -> st.SearchStrategy[Candidate]:
        kind, place = target
        visits = sorted((nth, rank) for rank, numbers in place.visits.items() for nth in numbers)
        return st.builds(
            lambda visit, size: Candidate(kind, visit[1], place.point, visit[0], size),
            st.sampled_from(visits),
            st.sampled_from(DISTURBANCES[kind].sizes),
        )

    return st.lists(st.sampled_from(targets).flatmap(at), min_size=1, max_size=max_size, unique=True)


def _ways(target: Target, chance: random.Random) -> list[Candidate]:
    """Order a target's faults. Each size comes first half way through the job: "the best so far" needs a past."""
    kind, place = target
    sizes, ranks = DISTURBANCES[kind].sizes, sorted(place.visits, reverse=True)
    ranks = ranks[:1] + ranks[-1:] if len(ranks) > 1 else ranks  # rank 0 is special, and the others alike
    ways = []
    for rank in ranks:
        visits = place.visits[rank]
        moments = [visits[len(visits) // 2], visits[-1], visits[0], chance.choice(visits)]
        for (when, nth), (how, size) in itertools.product(enumerate(moments), enumerate(sizes)):
            lateness = how + when + (0 if rank == ranks[0] else 1)
            ways.append((lateness, chance.random(), Candidate(kind, rank, place.point, nth, size)))
    return list(dict.fromkeys(way for *_, way in sorted(ways)))


def _caller(site: CallSite) -> tuple[str, str] | None:
    """The framework's own function that reached the point."""
    frames = (frame for frame in reversed(site.stack) if frame.library not in ("torch", "python"))
    return next(((frame.file, frame.function) for frame in frames), None)
