"""Find the first divergence, which is often well before the call in which the ranks stop."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence

from hangproof import frameworks
from hangproof.judge.blame import control_flow, launches
from hangproof.judge.proofs.matching import difference
from hangproof.model.history import KEPT_CALLS, Call, History
from hangproof.model.operations import Group
from hangproof.model.source import Sources

_LONGEST_DETOUR = 64
_LONGEST_SWAP = 256
_GAP_IN_SWAP = 8


def sequences(history: History, group: Group, ranks: tuple[int, int]) -> tuple[list[Call], list[Call]]:
    """Two ranks' calls on a group, from the oldest sequence number that is known for both."""
    paired = history.paired.get(group, {})
    known = [[seq for seq, calls in paired.items() if rank in calls] for rank in ranks]
    start = max((min(numbers) for numbers in known if numbers), default=0)

    def calls_of(rank: int) -> list[Call]:
        calls: list[Call] = []
        while call := history.calls_at(group, start + len(calls)).get(rank):
            calls.append(call)
        return calls

    return calls_of(ranks[0]), calls_of(ranks[1])


def with_early_calls(history: History, group: Group, ranks: tuple[int, int]) -> tuple[list[Call], list[Call]]:
    """As `sequences`, after those older calls that were kept."""
    a, b = sequences(history, group, ranks)
    early = sorted(history.early.get(group, {}).items())
    both = [calls for seq, calls in early if a and seq < a[0].seq and calls.keys() >= set(ranks)]
    return [calls[ranks[0]] for calls in both] + a, [calls[ranks[1]] for calls in both] + b


def first_divergence(sources: Sources, a: Sequence[Call], b: Sequence[Call], stop: int) -> int:
    """The position, at or before `stop`, at which the ranks left the common path for good."""
    sites_a, sites_b = {call.site.identity for call in a}, {call.site.identity for call in b}
    harmless: set[frozenset[int]] = set()  # pairs of sites that have been passed over
    position = 0
    while position < stop:
        end = position
        while end < stop and a[end].site.identity != b[end].site.identity:
            end += 1
        rejoins = end < min(len(a), len(b)) and a[end].site.identity == b[end].site.identity
        for at in range(position, end):
            pair = frozenset((a[at].site.identity, b[at].site.identity))
            if (
                pair in harmless
                or frameworks.stands_in(a[at].site.stack)
                or frameworks.stands_in(b[at].site.stack)
            ):
                continue
            if (
                _is_extra(a, b, at, sites_b) or _is_extra(b, a, at, sites_a)
            ) and not control_flow.are_alternatives(sources, *launches.comparable_stacks(a[at], b[at])):
                return at
            if not rejoins and not _are_roles(sources, a, b, at):
                return at
            harmless.add(pair)
        position = end + 1
    return stop


def detour(calls: Sequence[Call], other: Sequence[Call], at: int) -> int | None:
    """How many calls a rank makes, from `at`, before the one that its peer made there."""
    if at < len(other):
        for length, call in enumerate(calls[at + 1 : at + 1 + _LONGEST_DETOUR], start=1):
            if call.site.identity == other[at].site.identity:
                return length
    return None


def _is_extra(calls: Sequence[Call], other: Sequence[Call], at: int, other_sites: set[int]) -> bool:
    """A call that the peer never makes, after which the rank follows its peer one or more calls behind."""
    length = detour(calls, other, at)
    return length is not None and all(
        call.site.identity not in other_sites for call in calls[at : at + length]
    )


def _are_roles(sources: Sources, a: Sequence[Call], b: Sequence[Call], at: int) -> bool:
    """Whether two lines look like the two ends of one collective, as a root's and a receiver's do."""
    one, other = launches.comparable_stacks(a[at], b[at])
    if (a[at].handling is None) != (b[at].handling is None) or launches.are_on_different_threads(
        a[at], b[at]
    ):
        return False
    if [frame.identity for frame in one] == [frame.identity for frame in other]:  # only the labels differ
        return detour(a, b, at) is None and detour(b, a, at) is None
    if control_flow.are_alternatives(sources, one, other):
        return True
    both_guarded = control_flow.guard(sources, one, other) and control_flow.guard(sources, other, one)
    return bool(both_guarded) and detour(a, b, at) is None and detour(b, a, at) is None


def swap_at(sources: Sources, a: Sequence[Call], b: Sequence[Call], at: int) -> list[int]:
    """The positions, from `at`, in which both ranks make the same calls in another order."""
    balance: Counter[Hashable] = Counter()
    positions: list[int] = []
    for position in range(at, min(len(a), len(b), at + _LONGEST_SWAP)):
        one, other = _purpose(a[position]), _purpose(b[position])
        if one == other:
            if not positions or position - positions[-1] > _GAP_IN_SWAP:
                return []
            continue
        positions.append(position)
        balance[one] += 1
        balance[other] -= 1
        if not any(balance.values()):
            take_turns = _take_turns(sources, [a[i] for i in positions], [b[i] for i in positions])
            return [] if take_turns else positions
    return []


def first_swap(history: History) -> tuple[Call, Call] | None:
    """The first two calls that matched, but were paired out of order."""
    swaps = (first_swap_in(history, group, 3 * KEPT_CALLS) for group in history.paired)
    return history.early_swap or next(filter(None, swaps), None)


def first_swap_in(history: History, group: Group, length: int) -> tuple[Call, Call] | None:
    """The same, among the oldest `length` calls of one group."""
    if not group.backend:
        return None
    leader = min(history.present(group), default=0)
    suspects = {
        rank
        for seq in history.paired[group]
        for calls in [history.specimens_at(group, seq)]
        if (first := calls.get(leader))
        for rank, call in calls.items()
        if call.site is not first.site and call.site.identity != first.site.identity
    }
    for rank in sorted(suspects):
        a, b = sequences(history, group, (leader, rank))
        if (at := _first_silent_swap(history.sources, a, b, length)) is not None:
            return a[at], b[at]
    return None


def _first_silent_swap(sources: Sources, a: Sequence[Call], b: Sequence[Call], length: int) -> int | None:
    """The first position, below `length`, from which matching calls were paired out of order."""
    shared = set(map(_purpose, a)) & set(map(_purpose, b))
    for at in range(min(len(a), len(b), length)):
        if a[at].op.endswith("barrier") and not a[at].site.label:
            continue  # it carries nothing, so one is as good as another
        purposes = {_purpose(a[at]), _purpose(b[at])}
        if len(purposes) == 2 and purposes <= shared and _is_silent_swap(sources, a, b, at):
            return at
        if a[at].site.identity != b[at].site.identity and (
            _swaps_operands(sources, a, b, at) or _carry_different_things(a[at], b[at])
        ):
            return at
    return None


def _carry_different_things(one: Call, other: Call) -> bool:
    named = all(call.site.label and frameworks.needs_same_label(call.site.stack) for call in (one, other))
    return named and one.site.label != other.site.label


def _swaps_operands(sources: Sources, a: Sequence[Call], b: Sequence[Call], at: int) -> bool:
    """Two branches reduce the same variables, each from lines of its own, in another order."""
    operands: list[tuple[str, str]] = []
    for one, other in zip(a[at : at + _GAP_IN_SWAP], b[at : at + _GAP_IN_SWAP], strict=False):
        stacks = launches.comparable_stacks(one, other)
        depth = control_flow.parting(*stacks).depth
        if not control_flow.are_alternatives(sources, *stacks) or stacks[0][depth].library:
            return False
        pair = (sources.operand(stacks[0][depth]), sources.operand(stacks[1][depth]))
        if one.op not in ("all_reduce", "reduce", "barrier") or not all(pair):
            return False
        operands.append(pair)
        ours, theirs = zip(*operands, strict=True)
        if sorted(ours) == sorted(theirs):
            return ours != theirs
    return False


def _is_silent_swap(sources: Sources, a: Sequence[Call], b: Sequence[Call], at: int) -> bool:
    """Calls with different arguments that all match are paired on purpose, whatever their lines."""
    positions = swap_at(sources, a, b, at)
    alike: dict[Hashable, list[Call]] = {}
    for position in positions:
        alike.setdefault(_purpose(a[position]), []).append(a[position])
    calls = [side[position] for side in (a, b) for position in positions]
    if len({call.site.label for call in calls}) > 1 and _span_steps(a, positions):
        return False  # the keys name batches or files, which each rank may take in its own order
    return bool(positions) and all(
        any(difference(b[position], call) is None for call in alike[_purpose(b[position])])
        for position in positions
    )


def _span_steps(calls: Sequence[Call], positions: list[int]) -> bool:
    first, last = positions[0], positions[-1]
    return calls[first].step != calls[last].step or any(c.forwards for c in calls[first + 1 : last + 1])


def _purpose(call: Call) -> Hashable:
    """What a call is for, as far as that shows: its label, or else its line."""
    return call.site.label or call.site.user_frame or call.site.identity


def _take_turns(sources: Sources, a: list[Call], b: list[Call]) -> bool:
    """Each rank visits both of two conditional lines, as when the role of the root goes round."""
    one, other = launches.comparable_stacks(a[0], b[0])
    if frameworks.stands_in(one) or frameworks.stands_in(other):
        return True
    same_stacks = Counter(call.site.identity for call in a) == Counter(call.site.identity for call in b)
    conditional = control_flow.guard(sources, one, other) or control_flow.guard(sources, other, one)
    return same_stacks and bool(conditional) and not a[0].site.label
