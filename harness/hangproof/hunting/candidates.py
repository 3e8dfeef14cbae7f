"""The disturbances that real clusters and real data produce, at the points that a job has."""

from __future__ import annotations

import bisect
import itertools
import math
import os
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeVar

from hypothesis import strategies as st

from hangproof.faults.kinds import KINDS
from hangproof.model.faults import aim, base_of
from hangproof.model.frames import Stack, user_frames
from hangproof.model.history import Call, CallSite, History, Visit

_HUNTED = {name: kind.hunted for name, kind in KINDS.items() if kind.hunted}
DISTURBANCES = dict(sorted(_HUNTED.items(), key=lambda item: item[1].order))
APART = tuple(name for name, hunted in DISTURBANCES.items() if hunted.apart)
FILE_POINTS = ("lookup", "read")
_TRIALS_PER_SLOW_ONE = 60
_SHORTEST_LATENESS = 0.25
T = TypeVar("T")


@dataclass(eq=False)
class Place:
    """One call site of one point."""

    point: str
    where: str
    visits: dict[int, list[int]] = field(
        default_factory=dict
    )  # by rank: the numbers that the point has there
    frames: Stack = ()  # the user's
    lead: float = 0.0  # the most seconds from here until every rank had reached the next collective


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


Trial = tuple[Target, Candidate]


class Aim(Protocol):
    """What the job's branches say of a target. It changes as trials turn them."""

    def priority(self, target: Target) -> tuple[int, int]: ...

    def feeds_a_guard(self, target: Target) -> bool: ...

    def may_turn(self, target: Target) -> bool: ...


def places_in(history: History) -> list[Place]:
    """List a job's places, in the order in which it reaches them.

    Calls below one line of the user's and one caller in a framework are one place.
    """
    places: dict[object, Place] = {}
    for rank, log in history.ranks.items():
        calls = log.known_calls
        for site, visits in log.visits.items():
            key = (site.label, *(frame.identity for frame in site.stack if not frame.library), _caller(site))
            frame = site.user_frame
            where = f"{os.path.basename(frame.file)}:{frame.line}" if frame else "a library"
            place = places.setdefault(key, Place(site.label, where, frames=user_frames(site.stack)))
            place.visits[rank] = sorted([*place.visits.get(rank, []), *(visit.nth for visit in visits)])
            place.lead = max(place.lead, *(_lead(history, calls, visit) for visit in visits))
    return list(places.values())


def _lead(history: History, calls: Sequence[Call], visit: Visit) -> float:
    at = bisect.bisect(calls, visit.number, key=lambda call: call.number)
    if at == len(calls):
        return 0.0
    arrivals = history.calls_at(calls[at].group, calls[at].seq).values() if calls[at].is_collective else ()
    return max(call.time for call in (calls[at], *arrivals)) - visit.time


def sizes_of(target: Target) -> tuple[str, ...]:
    """The keys for a target's specs, the likeliest to matter first."""
    hunted, place = DISTURBANCES[target.kind], target.place
    if hunted.changes != "order" or base_of(place.point) == "collective":
        return hunted.sizes
    # Late enough for the others to do all that they can without this rank. A power of two varies little by run.
    seconds = 2 ** math.ceil(math.log2(max(2 * place.lead, _SHORTEST_LATENESS)))
    return (f"seconds={seconds:g}", *hunted.sizes)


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


def sweep(targets: Sequence[Target], seed: int, aim: Aim) -> Iterator[Trial]:
    """Yield the first round, which has every target once, and then the targets' other faults.

    Every second trial goes to a target that feeds a guard; in the first round, only if that guard is unturned.
    """
    chance = random.Random(seed)
    ways = {target: [(target, way) for way in _ways(target, chance)] for target in targets}
    # The kinds take turns, so that one with many sites crowds no other out.
    by_kind = [[target for target in targets if target.kind == kind] for kind in DISTURBANCES]
    order = sorted(_in_turn(by_kind), key=aim.priority)
    firsts = [ways[target][0] for target in order]
    aimed = [target for target in order if aim.feeds_a_guard(target)]
    others = list(_in_turn([ways[target][1:] for target in aimed]))

    def next_aimed(is_wanted: Callable[[Target], bool]) -> Iterator[Trial]:
        if trial := next((trial for trial in others if is_wanted(trial[0])), None):
            others.remove(trial)
            yield trial

    for first in firsts:
        if not aim.may_turn(first[0]):
            yield from next_aimed(aim.may_turn)
        yield first
    slow = [
        (target, way._replace(size=size))
        for target, way in reversed(firsts)
        if (size := DISTURBANCES[way.kind].slow_size)
    ]
    rest = [_in_turn([ways[target][1:] for target in own if target not in aimed]) for own in by_kind]
    for count, trial in enumerate(_in_turn(rest), start=1):
        yield from next_aimed(lambda _: True)
        yield trial
        if count % _TRIALS_PER_SLOW_ONE == 0 and slow:
            yield slow.pop(0)
    yield from others
    yield from slow


def elsewhere(target: Target, candidate: Candidate) -> list[Candidate]:
    """The same fault at the end of the job, at its start, and on the other rank.

    One that changes a job's course often hangs it at only one of those: DDP, for one, raises in its next step.
    """
    visits = target.place.visits
    own = [candidate._replace(nth=visits[candidate.rank][at]) for at in (-1, 0)]
    ranks = (rank for rank in _ranks(target.place) if rank != candidate.rank)
    return own + [candidate._replace(rank=rank, nth=visits[rank][len(visits[rank]) // 2]) for rank in ranks]


def _ranks(place: Place) -> list[int]:
    """Rank 0 is special, and the others are alike."""
    return list(dict.fromkeys((max(place.visits), min(place.visits))))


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
            st.sampled_from(sizes_of(target)),
        )

    return st.lists(st.sampled_from(targets).flatmap(at), min_size=1, max_size=max_size, unique=True)


def _ways(target: Target, chance: random.Random) -> list[Candidate]:
    """Order a target's faults. Each size comes first half way through the job: "the best so far" needs a past.

    But a race for a file is most often one for who creates it, and a class has to be missing from the start.
    """
    kind, place = target
    sizes, ranks = sizes_of(target), _ranks(place)
    ways = []
    for rank in ranks:
        visits = place.visits[rank]
        moments = [visits[len(visits) // 2], visits[-1], visits[0], chance.choice(visits)]
        for how, size in enumerate(sizes):
            from_the_start = place.point == "lookup" or (place.point == "batch" and "times=all" in size)
            for when, nth in enumerate([visits[0], *moments] if from_the_start else moments):
                lateness = how / 2 + when + (0 if rank == ranks[0] else 1)
                ways.append((lateness, chance.random(), Candidate(kind, rank, place.point, nth, size)))
    return list(dict.fromkeys(way for *_, way in sorted(ways)))


def _caller(site: CallSite) -> tuple[str, str] | None:
    """The framework's own function that reached the point."""
    frames = (frame for frame in reversed(site.stack) if frame.library not in ("torch", "python"))
    return next(((frame.file, frame.function) for frame in frames), None)
