"""Find the ranks that the others keep waiting for, by the times at which ranks make the same collective.

Only ranks on one machine are compared, as another's clock may differ by more than a slow rank is late.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby, islice, pairwise
from typing import NamedTuple

from hangproof.model.history import Call, History, RankLog
from hangproof.model.notes import SlowRank
from hangproof.model.operations import FORMING_OPS, P2P_OPS, Group

MOST_CALLS = 200_000  # of all ranks together
MOST_CALLS_OF_A_FAILURE = 8_000  # whose verdict should not have to wait
_MOST_CALLS_OF_A_RANK = 2_000
_FEWEST_TIMES = 10
_LATE_SECONDS = 0.002  # less is the scheduler's doing
_LEAST_SECONDS, _LEAST_SHARE = 0.15, 0.1  # that a rank must cost in all, and of the time
_DEVIATIONS = 3.1  # a rank that is late by the toss of a coin gets this far once in 1,000 jobs

Interval = tuple[float, float]


class _Arrival(NamedTuple):
    call: Call
    usual: float  # when half of the ranks had made this collective
    last: float  # when all had, or when this one went on

    @property
    def lateness(self) -> float:
        return self.call.time - self.usual


def find(history: History, most_calls: int = MOST_CALLS) -> tuple[SlowRank, ...]:
    """Among the latest calls. The rank that costs most comes first."""
    each = min(most_calls // max(len(history.ranks), 1), _MOST_CALLS_OF_A_RANK)
    if each < _FEWEST_TIMES:
        return ()
    calls = {rank: list(islice(reversed(log.calls), each))[::-1] for rank, log in history.ranks.items()}
    late = filter(None, map(_slow_rank, _arrivals(history, calls).values()))
    found = (
        slow
        for slow in late
        if not _has_untimed_waits(history, history.ranks[slow.call.rank], calls[slow.call.rank])
    )
    return tuple(sorted(found, key=lambda slow: -slow.seconds))


def _arrivals(history: History, calls: dict[int, list[Call]]) -> dict[int, list[_Arrival]]:
    together: dict[tuple[str, Group], dict[int, list[Call]]] = defaultdict(lambda: defaultdict(list))
    next_time: dict[Call, float] = {}
    for rank, own in calls.items():
        next_time.update((call, following.time) for call, following in pairwise(own))
        timed = [call for call in own if call.is_collective and call.op not in FORMING_OPS and call.time]
        for group, stretch in groupby(timed, key=lambda call: call.group):  # a large group is slow to hash
            by_seq = together[history.ranks[rank].host, group]
            for call in stretch:
                by_seq[call.seq].append(call)
    arrivals: dict[int, list[_Arrival]] = defaultdict(list)
    for same in (same for by_seq in together.values() for same in by_seq.values() if len(same) > 1):
        same.sort(key=lambda call: call.time)
        usual = same[(len(same) - 1) // 2]
        # Nobody waits for a rank if its peers go on to their next calls, as under NCCL, or between DDP's buckets.
        for call in (call for call in same if call.time <= next_time.get(usual, math.inf)):
            last = min(same[-1].time, next_time.get(call, math.inf))
            arrivals[call.rank].append(_Arrival(call, usual.time, last))
    return arrivals


def _has_untimed_waits(history: History, log: RankLog, calls: list[Call]) -> bool:
    """Whether it may be late only because it has waited: for a message, or for another machine in another group."""
    operations = {id(call.operation): call.operation for call in calls}.values()
    memberships = {operation.group.members for operation in operations if operation.op not in FORMING_OPS}
    memberships.discard(())
    peers = (history.ranks.get(rank) for members in memberships for rank in members)
    return any(operation.op in P2P_OPS for operation in operations) or (
        len(memberships) > 1 and any(peer is None or peer.host != log.host for peer in peers)
    )


def _slow_rank(arrivals: list[_Arrival]) -> SlowRank | None:
    by_site: dict[int, list[_Arrival]] = defaultdict(list)
    for arrival in arrivals:
        by_site[arrival.call.site.identity].append(arrival)
    sites = [same for same in by_site.values() if _is_always_late(same)]
    if not sites:
        return None
    late = [arrival for same in sites for arrival in same]
    # From the first arrival on: ranks start up at different speeds, and that is no part of the pace.
    start = min(arrival.call.time for arrival in late)
    span = max(arrival.call.time for arrival in late) - start
    # A rank that is late because it has waited for a third one only passes the delay on.
    waited = _length(((arrival.call.time, arrival.last) for arrival in arrivals), start, start + span)
    seconds = _length(((arrival.usual, arrival.call.time) for arrival in late), start, start + span) - waited
    if seconds < max(_LEAST_SECONDS, _LEAST_SHARE * span):
        return None
    worst = max(sites, key=lambda same: sum(arrival.lateness for arrival in same))
    latenesses = sorted(arrival.lateness for arrival in worst)
    return SlowRank(worst[-1].call, latenesses[len(worst) // 2], seconds, span)


def _is_always_late(arrivals: list[_Arrival]) -> bool:
    count, late = len(arrivals), sum(arrival.lateness >= _LATE_SECONDS for arrival in arrivals)
    beyond_chance = (count + _DEVIATIONS * math.sqrt(count)) / 2
    return count >= _FEWEST_TIMES and late >= max(0.8 * count, beyond_chance)


def _length(intervals: Iterable[Interval], start: float, end: float) -> float:
    """How much of the time from `start` to `end` they cover. Those of asynchronous calls overlap."""
    total, reached = 0.0, start
    for begins, ends in sorted(intervals):
        if (ends := min(ends, end)) > (begins := max(begins, reached)):
            total, reached = total + ends - begins, ends
    return total
