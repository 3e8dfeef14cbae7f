"""Whether the calls that share a sequence number can match."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

from hangproof.model.history import Call, Difference, History, MatchedPrefix, State
from hangproof.model.operations import UNKNOWN, Group

_BYTE_TYPES = ("uint8", "int8")
_SUMS = {"SUM", "PREMUL_SUM"}  # each rank scales only its own input


class Mismatch(NamedTuple):
    one: Call
    other: Call
    what: Difference

    @property
    def blocks(self) -> bool:
        """Whether the calls wait for each other for ever. The other kinds abort or return wrong data."""
        return self.what in ("operation", "root")


def mismatches(history: History) -> list[Mismatch]:
    """The first mismatch of each group, oldest first."""
    found = (scan(history, group)[1] for group in history.paired)
    return sorted(filter(None, found), key=lambda mismatch: mismatch.one.time)


def mismatch_in_entered_calls(history: History) -> Mismatch | None:
    """A mismatch that keeps a host inside its call: NCCL connects there, at the first use of each algorithm.

    It counts only once the call has lasted, as until then torch may yet reject it.
    """
    entered = [call for log in history.ranks.values() for call in log.entered_calls if call.is_collective]
    places = dict.fromkeys((call.group, call.seq) for call in entered)
    return next(filter(None, (_among(history.calls_at(*place)) for place in places)), None)


def leads_to_deadlock(history: History, mismatch: Mismatch) -> bool:
    """Whether these calls, or later ones on their group, will wait for each other for ever."""
    group = mismatch.one.group
    numbers = (seq for seq in history.paired[group] if seq >= mismatch.one.seq)
    later = (mismatch_at(history, group, seq) for seq in numbers if _may_block(history, group, seq))
    return any(found and found.blocks for found in later)


def scan(history: History, group: Group) -> tuple[MatchedPrefix, Mismatch | None]:
    """Check a group's calls, from those already known to match. Return how far they match, and what ends that."""
    paired = history.paired[group]
    members = [rank for rank in history.present(group) if not history.ranks[rank].gap]
    known = history.matched.get(group)
    seq = known.seq if known and known.members == members else min(paired, default=0)
    if any(history.ranks[rank].wrapped for rank in members):
        oldest = (min((n for n, calls in paired.items() if rank in calls), default=0) for rank in members)
        seq = max(seq, *oldest)
    matched, everyone = seq, set(members)
    alike = history.known_to_match(group, members, seq)
    while True:
        if seq in alike:
            is_final = True
        elif len(calls := history.specimens_at(group, seq)) < min(2, len(members) or 1):
            return MatchedPrefix(members, matched), None
        elif _are_identical(calls.values()):
            is_final = calls.keys() >= everyone
        elif mismatch := mismatch_at(history, group, seq):
            return MatchedPrefix(members, matched), mismatch
        else:
            is_final = all(rank in calls and _is_settled(history, paired[seq][rank]) for rank in members)
        if is_final and matched == seq:
            matched += 1
        seq += 1


def mismatch_at(history: History, group: Group, seq: int) -> Mismatch | None:
    """Two calls with this sequence number that cannot match; if there is a choice, two that block."""
    made = history.calls_at(group, seq)
    return _among({rank: call for rank, call in made.items() if _is_settled(history, call)})


def _may_block(history: History, group: Group, seq: int) -> bool:
    return (
        len({(call.op, call.operation.peer) for call in set(history.specimens_at(group, seq).values())}) != 1
    )


def _among(by_rank: Mapping[int, Call]) -> Mismatch | None:
    calls = [call for _, call in sorted(by_rank.items())]
    sized = max(calls, key=lambda call: call.count != UNKNOWN, default=None)
    found = [Mismatch(sized, call, what) for call in calls if sized and (what := difference(sized, call))]
    return max(found, key=lambda mismatch: mismatch.blocks, default=None)


def difference(one: Call, other: Call) -> Difference | None:
    """What stops two calls from matching. Shapes may differ: only the number of elements counts."""
    a, b = one.operation, other.operation
    if a.op != b.op:
        return "operation"
    if a.peer != b.peer:
        return "root"
    if one.count == other.count == 0:
        return None
    if a.dtype != b.dtype and a.dtype and b.dtype:  # an empty tensor is recorded without one
        copies_bytes = "reduce" not in a.op
        if not (copies_bytes and (a.dtype in _BYTE_TYPES or b.dtype in _BYTE_TYPES)):
            return "dtype"
    if UNKNOWN not in (one.count, other.count) and one.count * a.itemsize != other.count * b.itemsize:
        return "size"
    reduce_ops = {a.reduce_op, b.reduce_op} - {""}
    return "reduce op" if len(reduce_ops) > 1 and reduce_ops != _SUMS else None


def _is_settled(history: History, call: Call) -> bool:
    """Whether torch can no longer reject the call, which would give its sequence number to the next one."""
    log = history.ranks[call.rank]
    if call.state != State.CALLED or log.gone:
        return True
    if call.group.queues and call.op != "barrier":  # it only waits for its group to connect
        return False
    return any(wait.call is call and wait.is_blocking for wait in log.waits.values())  # as barriers may


def _are_identical(calls: Collection[Call]) -> bool:
    """A quick test that most calls pass: torch has accepted them all, and their arguments are the same."""
    first, called = next(iter(calls)), State.CALLED
    operation, count = first.operation, first.count
    return not [c for c in calls if c.operation is not operation or c.count != count or c.state is called]
