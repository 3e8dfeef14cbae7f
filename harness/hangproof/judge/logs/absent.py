"""The rank that never came to the call that the others wait in. The rules go from the best evidence to the weakest."""

from __future__ import annotations

from collections.abc import Sequence

from hangproof.judge.logs.facts import Facts, cite, cite_waits, finding, in_sets, lines_in, lines_of, ranks_of
from hangproof.model import logs
from hangproof.model.causes import Cause
from hangproof.model.findings import Finding
from hangproof.model.logs import Absence, Basis, Cited, Counters, Message, Ranks, Stacks, StuckWatchdog, Wait
from hangproof.model.verdict import Outcome


def by_counters(facts: Facts) -> Finding | None:
    """A rank reports that it has finished all that it queued on the group, and never queued the call."""
    own: dict[str, list[Counters]] = {}
    for each in facts.all(Counters):
        if each.rank is not None and each.rank not in facts.wait_of:
            own.setdefault(each.group, []).append(each)
    for group, waits in facts.by_group.items():
        lowest = min((wait.seq for wait in waits if wait.seq is not None and not wait.is_p2p), default=0)
        idle = [each for each in own.get(group, ()) if each.enqueued < lowest]
        if group and idle:
            return _late_or_alone(facts, idle, waits, "counters")
    return None


def by_name(facts: Facts) -> Finding | None:
    """A monitored barrier, the desync report or a missing key of the store names the rank."""
    named = [each for each in facts.all(Absence) if each.rank is not None and not _waits_too(facts, each)]
    return _late_or_alone(facts, named, facts.log.waits, "named") if named else None


def by_silence(facts: Facts) -> Finding | None:
    """Every rank but one reports a wait, in a log that would have that one's too."""
    if len(facts.unseen) != 1 or not facts.wait_of or _has_arrived(facts, rank := facts.unseen[0]):
        return None
    endings = {wait.ending for wait in facts.log.waits}
    if stuck := [each for each in facts.all(StuckWatchdog) if each.rank == rank]:
        return _late(facts, (rank,), "watchdog", cite(stuck[0]))
    if not facts.would_have_heard(rank) or not endings & {"timeout", "lost peer"}:
        return None
    # Ranks in different calls time out at different times, and a launcher stops the rest at the first.
    unnumbered = [wait for wait in facts.log.waits if wait.seq is None and not wait.group and not wait.is_p2p]
    if "timeout" in endings and len({wait.op for wait in unnumbered} - {""}) > 1:
        return None
    return _late(facts, (rank,), "silence" if "timeout" in endings else "gone", _last_words(facts, rank))


def by_silence_in_a_group(facts: Facts) -> Finding | None:
    """The same for one smaller group, whose ranks are evenly spaced, while the rest of the job had not yet waited."""
    timeouts = [wait for wait in facts.log.waits if wait.ending == "timeout"]
    if (
        len(timeouts) < 2
        or len({(wait.group, wait.seq) for wait in facts.log.waits}) > 1
        or not facts.by_group
    ):
        return None
    known = {w.group_rank: w.rank for w in timeouts if w.group_rank is not None and w.rank is not None}
    is_smaller = timeouts[0].group != logs.DEFAULT_GROUP and len(known) == len(timeouts)
    # Ranks that lived to get the dump signal were not merely stopped before their own timeouts.
    size = facts.size_of(timeouts, is_smaller=set(facts.unseen) <= set(ranks_of(facts.all(Counters))))
    if not is_smaller or size != len(known) + 1 or len(holes := set(range(size)) - known.keys()) != 1:
        return None
    first, last, hole = min(known), max(known), holes.pop()
    step = (known[last] - known[first]) // (last - first)
    rank = known[first] + (hole - first) * step
    is_even = all(known[place] == known[first] + (place - first) * step for place in known)
    if not is_even or rank not in facts.unseen or not facts.would_have_heard(rank):
        return None
    return _late(facts, (rank,), "silence", _last_words(facts, rank))


def by_watchdog(facts: Facts) -> Finding | None:
    """One rank's watchdog got stuck, and ended the job before the others' calls had timed out."""
    stuck = facts.all(StuckWatchdog)
    ranks = ranks_of(stuck)
    others = set(facts.unseen).difference(ranks)
    is_alone = len(ranks) == 1 and ranks[0] in facts.unseen and facts.log.world_size > 2
    if not is_alone or not all(facts.would_have_heard(rank) for rank in others):
        return None
    return _late(facts, ranks, "watchdog", cite(stuck[0]))


def _waits_too(facts: Facts, named: Absence) -> bool:
    """A rank that waits in the same call was only late, and one that waits on another group is held up itself."""
    wait = facts.wait_of.get(named.rank or 0)
    return wait is not None and (wait.op == "monitored_barrier" or wait.is_forming or wait.backend == "nccl")


def _has_arrived(facts: Facts, rank: int) -> bool:
    """Its counters show that it made the calls that the others wait in, as a broadcast's root may have."""
    counters = {each.group: each.enqueued for each in facts.all(Counters) if each.rank == rank}
    waits = [wait for wait in facts.log.waits if wait.seq is not None and not wait.is_p2p]
    return bool(waits) and all(counters.get(wait.group, -1) >= (wait.seq or 0) for wait in waits)


def _last_words(facts: Facts, rank: int) -> tuple[Cited, ...]:
    said = [each for each in facts.all(Counters) if each.rank == rank][:1]
    last = [Cited((rank,), facts.log.last_lines[rank])] if rank in facts.log.last_lines else []
    return (*last, *cite(*said, *filter(None, [facts.exit_of.get(rank)])))


def _late_or_alone(
    facts: Facts, late: Sequence[Message], waits: Sequence[Wait], basis: Basis
) -> Finding | None:
    """Where most ranks did not make the call, they may be stuck, or the call may be an extra one."""
    ranks = ranks_of(late)
    cited = (Cited(ranks, late[0].quote),)
    size = facts.size_of(waits) if waits else facts.log.world_size
    is_few = 2 * len(ranks) <= size
    if basis == "counters" and len(facts.wait_of) == 1:  # the ranks that are not seen may be idle too
        is_few = size == 2 and facts.has_every_rank
    if is_few or not waits or waits[0].is_forming or waits[0].op == "monitored_barrier":
        return _late(facts, ranks, basis, cited)
    waiting = in_sets(waits)
    found = logs.DifferentCalls(waiting, (), ranks, (*cite_waits(waiting), *cited))
    return finding(Outcome.HANG, Cause.STALLED_RANK, found, (), lines_of(waiting))


def _late(facts: Facts, ranks: Ranks, basis: Basis, cited: Sequence[Cited]) -> Finding:
    waiting = in_sets(wait for wait in facts.log.waits if wait.rank not in ranks)
    stacks = {each.rank: each for each in facts.all(Stacks) if each.rank in ranks}
    lines = [line for each in stacks.values() for line in lines_in(each.rank, each.threads[0])[:1]]
    lines += lines_of(in_sets(wait for wait in facts.log.waits if wait.rank in ranks))
    quotes = (*cited, *cite(*stacks.values()), *cite_waits(waiting))
    found = logs.NeverArrived(ranks, basis, waiting, bool(lines), quotes)
    is_forming = bool(waiting) and waiting[0].wait.op in logs.STARTING
    outcome, cause = Outcome.HANG, Cause.RENDEZVOUS if is_forming else Cause.STALLED_RANK
    if basis == "gone":
        # torchrun's summary would show a rank that was killed, so this one has left by itself.
        has_finished = any(each.is_root_cause for each in facts.exit_of.values())
        outcome, cause = (
            (Outcome.HANG, Cause.SKIPPED_COLLECTIVE) if has_finished else (Outcome.CRASH, Cause.KILLED)
        )
    is_observed = basis in ("counters", "named")
    return finding(outcome, cause, found, ranks, lines + lines_of(waiting), is_observed=is_observed)
