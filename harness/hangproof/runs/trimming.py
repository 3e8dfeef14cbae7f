"""Keep a growing history bounded, and note how far its calls match so that they are checked only once."""

from __future__ import annotations

import bisect
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from itertools import chain
from types import MappingProxyType

from hangproof.judge.blame import alignment
from hangproof.judge.proofs import matching
from hangproof.model.history import KEPT_CALLS, History, Paired
from hangproof.model.operations import Group
from hangproof.model.paths import Turn

_AFTER_A_MISMATCH = 256  # calls to keep just after it, and at the end
_BEFORE_A_SIGN, _AFTER_A_SIGN = 16, 72
_AROUND_A_TURN = 2
_MOST_EARLY = 2000  # calls of one group


def trim(history: History, first_turns: Mapping[int, Collection[Turn]] = MappingProxyType({})) -> None:
    """`first_turns` has each rank's, if its path is recorded."""
    for group, paired in history.paired.items():
        matched, mismatch = matching.scan(history, group)
        history.matched[group] = matched
        if len(paired) <= 2 * KEPT_CALLS:
            continue
        if mismatch:  # a watched job may go on after it
            at, newest = mismatch.one.seq, max(paired)
            _keep_signs(history, group, at - KEPT_CALLS, first_turns)
            history.paired[group] = {
                seq: calls
                for seq, calls in paired.items()
                if -KEPT_CALLS <= seq - at <= _AFTER_A_MISMATCH or newest - seq <= _AFTER_A_MISMATCH
            }
        elif (dropped := matched.seq - min(paired) - KEPT_CALLS) > KEPT_CALLS / 2:
            history.early_swap = history.early_swap or alignment.first_swap_in(history, group, dropped)
            _keep_signs(history, group, matched.seq - KEPT_CALLS, first_turns)
            history.paired[group] = {seq: c for seq, c in paired.items() if seq >= matched.seq - KEPT_CALLS}


def _keep_signs(
    history: History, group: Group, end: int, first_turns: Mapping[int, Collection[Turn]]
) -> None:
    """Of the calls below `end`, which are about to be dropped, keep those that a later hang may be traced to."""
    paired, early = history.paired[group], history.early.setdefault(group, {})
    dropped = [seq for seq in paired if seq < end]
    if not dropped or len(early) >= _MOST_EARLY:
        return
    wanted = [
        range(seq - _BEFORE_A_SIGN, seq + _AFTER_A_SIGN) for seq in _new_differences(history, group, dropped)
    ]
    near = [seq for seq in paired if seq < end + _AROUND_A_TURN]  # a turn may come just after the last to go
    turns = _after_lone_turns(paired, near, first_turns)
    wanted += [range(seq - _AROUND_A_TURN, seq + _AROUND_A_TURN) for seq in turns]
    fresh = [seq for seq in dict.fromkeys(chain(*wanted)) if seq in paired and seq not in early]
    for seq in fresh[: _MOST_EARLY - len(early)]:
        early[seq] = paired[seq]
        for rank, call in paired[seq].items():
            bisect.insort(history.ranks[rank].early_calls, call, key=lambda call: call.number)


def _new_differences(history: History, group: Group, numbers: list[int]) -> Iterator[int]:
    """Where calls from different lines, or after different numbers of forward passes, paired for the first time."""
    for seq in numbers:
        calls = history.specimens_at(group, seq).values()
        kinds = frozenset([(call.site.identity, call.forwards) for call in calls])
        if len(kinds) > 1 and kinds not in history.early_signs:
            history.early_signs.add(kinds)
            yield seq


def _after_lone_turns(
    paired: Paired, numbers: list[int], first_turns: Mapping[int, Collection[Turn]]
) -> Iterator[int]:
    """The calls that followed a rank's first turn on a way that some other rank has never taken."""
    takers = Counter(turn.way for turns in first_turns.values() for turn in turns)
    for rank, turns in first_turns.items():
        lone = [turn for turn in turns if takers[turn.way] < len(first_turns)]
        calls = [paired[seq][rank] for seq in numbers if rank in paired[seq]] if lone else []
        for turn in lone:
            at = bisect.bisect_right(calls, turn.position, key=lambda call: call.number)
            if at < len(calls) and (at or calls[0].seq == 0):  # or else it was kept with earlier calls
                yield calls[at].seq
