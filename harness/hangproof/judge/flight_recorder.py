"""Judge ranks that each wrote down their own calls once, as Flight Recorder does.

Two paired calls that cannot match are proof, as ever. A call that a rank lacks is not: its dump may be older
than its peers'. Nor does a dump say whether a rank has exited, or whether a call failed.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from hangproof.judge import deadlocks, dump_culprits
from hangproof.judge.blame import alignment, divergence, likely_fork
from hangproof.judge.blame.finding import finding_of
from hangproof.judge.blame.rank_set import RankSet
from hangproof.judge.diagnose import diagnose
from hangproof.judge.dump_culprits import Cycle, Late, Root, Unfinished
from hangproof.judge.dump_waits import Pending, Progress, Waits
from hangproof.judge.places import call_lines, places_of
from hangproof.judge.proofs import matching
from hangproof.model import causes, notes
from hangproof.model.causes import Cause, Waiters
from hangproof.model.ending import Ending
from hangproof.model.findings import Finding
from hangproof.model.history import Call, History, Position, State, Wait
from hangproof.model.operations import Group
from hangproof.model.verdict import Outcome

_MAY_ONLY_BE_LATE = (Cause.EXTRA_COLLECTIVE, Cause.SKIPPED_COLLECTIVE, Cause.UNEVEN_STEPS)
_MOST_PLACES = 16
_MOST_TRACED = 8  # deadlocks, each of which takes a copy of the history
_CALLS_IN_COMMON = 16  # after so many, earlier ones are unlikely to change the blame


def diagnose_dumps(history: History, progress: Progress) -> Finding:
    """One finding for all the hangs that the dumps show."""
    mismatched = _mismatched(history, progress.is_aligned)
    waits = Waits(history, progress)
    roots = dump_culprits.roots(waits, {rank for group in mismatched for rank in group.members})
    hangs = [*mismatched.values(), *(_finding(waits, root, n < _MOST_TRACED) for n, root in enumerate(roots))]
    hangs = [each for each in hangs if each.outcome != Outcome.INCONCLUSIVE] or hangs[:1]
    found = (
        _together(hangs) if hangs else _reordered(history) or _nothing(history, progress.passed_without_peers)
    )
    if mismatched:
        return found
    awaited = (root.pending.absent for root in roots if isinstance(root, Unfinished))
    unnamed = tuple(sorted(set(history.absent).difference(*awaited)))
    if unnamed and not isinstance(found.evidence, causes.DumpsAgree):
        found = found.with_notes(notes.NoDump(unnamed))
    if any(not isinstance(root, Unfinished) for root in roots):
        found = found.with_notes(notes.DumpLimit("not simultaneous"))
    return replace(found, certain=False)


def may_have_begun_earlier(history: History, found: Finding) -> bool:
    """Whether the ranks' calls differ from about the oldest that were read, or only in their number."""
    if not isinstance(found.evidence, causes.Diverged) or not found.divergence:
        return False
    group, seq = found.divergence
    before = history.calls_at(group, seq - _CALLS_IN_COMMON)
    return found.cause == Cause.UNEVEN_STEPS or len(before) < len(history.present(group))


def _together(hangs: list[Finding]) -> Finding:
    first, *others = hangs
    if not others:
        return first
    places = [*(place for each in hangs for place in each.places[:1]), *first.places[1:]]
    lines = [notes.OtherLine(each.culprits, each.places[0].frame) for each in others if each.places]
    standstills: dict[notes.Standstill, tuple[int, ...]] = {}
    for note in (note for each in hangs for note in each.notes if isinstance(note, notes.GpuStopped)):
        standstills[note.sign] = (*standstills.get(note.sign, ()), *note.ranks)
    return replace(
        first,
        culprits=tuple(sorted({rank for each in hangs for rank in each.culprits})),
        places=tuple(dict.fromkeys(places))[:_MOST_PLACES],
        others=tuple(each.evidence for each in others),
        notes=(
            *lines[:_MOST_PLACES],
            *(notes.GpuStopped(ranks, sign) for sign, ranks in standstills.items()),
            *(note for note in first.notes if not isinstance(note, notes.GpuStopped)),
        ),
    )


def _mismatched(history: History, is_aligned: bool) -> dict[Group, Finding]:
    """The first mismatch, and those among other ranks. One that shares a rank may only follow from it."""
    groups = [mismatch.one.group for mismatch in matching.mismatches(history)]
    findings: dict[Group, Finding] = {}
    involved: set[int] = set()
    for group in groups:
        if involved.isdisjoint(group.members):
            narrowed = replace(history, paired={group: history.paired[group]}) if findings else history
            found = diagnose(narrowed, Ending("proof"))
            findings[group] = replace(found, certain=found.certain and is_aligned)
        involved.update(group.members)
    return findings


def _finding(waits: Waits, root: Root, is_traced: bool) -> Finding:
    match root:
        case Late(ranks, pending, None):
            return _not_made(waits, ranks, pending)
        case Late(ranks, pending, sign):
            assert sign
            waiters = _waiters(pending, ranks)
            evidence: causes.Evidence = causes.NeverReached(ranks, waiters)
            if not waiters.call.is_collective:
                evidence = causes.HeldUp(Cause.STALLED_RANK, ranks, None, waiters)
            places = places_of(call_lines([*(waits.queues[rank][0] for rank in ranks), waiters.call]))
            return Finding(
                Outcome.HANG, evidence, False, ranks, places, notes=(notes.GpuStopped(ranks, sign),)
            )
        case Unfinished(pending):
            return _unfinished(pending, waits.may_have_finished)
        case Cycle(calls):
            return _deadlock(waits.history, calls, is_traced)


def _unfinished(pending: Pending, may_have_finished: bool) -> Finding:
    absent, places = tuple(sorted(pending.absent)), places_of(call_lines(pending.calls.values()))
    evidence = causes.DumpsAgreeOnWait(Cause.MISSING_RECORD, _waiters(pending), absent)
    if absent:
        # Where most dumps are missing, they were not written or not collected, and that is no sign of a fault.
        culprits = absent if len(absent) <= len(pending.calls) + len(pending.finished) else ()
        return Finding(Outcome.HANG, evidence, False, culprits, places)
    if may_have_finished or pending.call.group.backend == "gloo":
        return Finding(
            Outcome.INCONCLUSIVE, evidence, False, (), places, notes=(notes.DumpLimit("marked late"),)
        )
    return Finding(Outcome.HANG, replace(evidence, cause=Cause.STALLED_COLLECTIVE), False, (), places)


def _not_made(waits: Waits, late: tuple[int, ...], pending: Pending) -> Finding:
    """The hosts of these ranks have not made a call. It may be one that nobody should have made."""
    history, waiters = waits.history, _waiters(pending, late)
    call = waiters.call
    last_lines = [line for rank in late for line in call_lines(list(history.ranks[rank].calls)[-1:])]
    places = places_of([(late[0], call.site.user_frame), *last_lines])
    if not call.is_collective:
        return Finding(Outcome.HANG, causes.UnansweredP2P(call, peer_exited=False), False, late, places)
    if _is_for_one_rank(history, call, late[0]) or _took_other_lines(history, call, late[0]):
        instead = {rank: queue[0] for rank, queue in waits.queues.items()} | dict.fromkeys(late)
        found = finding_of(*divergence.trace(history, call, late[0], instead), Outcome.HANG, certain=False)
        is_earlier = found.divergence != (call.group, call.seq) and found.cause != Cause.UNEVEN_STEPS
        if is_earlier or found.cause not in _MAY_ONLY_BE_LATE or _is_for_one_rank(history, call, late[0]):
            return found
    position = Position(call.group, call.seq)
    return Finding(Outcome.HANG, causes.NeverReached(late, waiters), False, late, places, position)


def _took_other_lines(history: History, call: Call, late: int) -> bool:
    """Whether the ranks' earlier calls came from different lines. Only the source tells that from a root's line."""
    frame = call.site.user_frame
    if frame is None or history.sources.text(frame.file, frame.line) is None:
        return False
    ours, theirs = alignment.sequences(history, call.group, (call.rank, late))
    return any(one.site.identity != other.site.identity for one, other in zip(ours, theirs, strict=False))


def _deadlock(history: History, calls: Sequence[Call], is_traced: bool) -> Finding:
    found = None
    if is_traced and all(call.is_collective for call in calls):
        found = deadlocks.diagnose(_cut_at(history, calls), Ending("proof"))
    ordered = tuple(sorted(calls, key=lambda call: (call.is_collective, call.rank)))
    ranks = tuple(call.rank for call in calls)
    return found or Finding(
        Outcome.HANG, causes.P2PCycle(ordered), False, ranks, places_of(call_lines(ordered))
    )


def _cut_at(history: History, calls: Sequence[Call]) -> History:
    """A history in which these ranks have got no further than these calls, and no other rank waits."""
    ends = {call.rank: call for call in calls}
    logs = {rank: replace(log, calls=deque(), waits={}) for rank, log in history.ranks.items()}
    cut = History(logs, history.sources, next_seq={g: dict(seqs) for g, seqs in history.next_seq.items()})
    for rank, log in history.ranks.items():
        end = ends.get(rank)
        for call in (call for call in log.calls if call.is_collective):
            if end and call.number > end.number:
                cut.next_seq[call.group][rank] = min(call.seq, cut.next_seq[call.group][rank])
            else:
                cut.paired.setdefault(call.group, {}).setdefault(call.seq, {})[rank] = call
                if call is end or call.state == State.DONE:
                    logs[rank].calls.append(call)
        if end:
            logs[rank].waits = {0: Wait(end, end.site, 0.0, other_threads=1)}
    return cut


def _is_for_one_rank(history: History, call: Call, late: int) -> bool:
    """Whether one rank made the call, under a condition on the rank."""
    calls = history.ranks[late].calls
    callers, others = RankSet(history, (call.rank,), call.rank, call), RankSet(history, (late,), late, None)
    fork = likely_fork.around_call(callers, replace(others, call=calls[-1] if calls else None))
    return bool(fork and fork.control.is_about_rank and len(history.calls_at(call.group, call.seq)) == 1)


def _reordered(history: History) -> Finding | None:
    """Only the source tells calls in another order from ranks that take turns."""
    frames = [call.site.user_frame for call in alignment.first_swap(history) or ()]
    if frames and all(frame and history.sources.text(frame.file, frame.line) for frame in frames):
        return replace(diagnose(history, Ending("exited")), notes=())
    return None


def _nothing(history: History, passed: Sequence[Call]) -> Finding:
    logs = [log for log in history.ranks.values() if not log.absent]
    collectives = max(log.collectives for log in logs)
    evidence = causes.DumpsAgree(tuple(log.rank for log in logs), collectives, tuple(history.absent))
    places = places_of(call_lines(log.calls[-1] for log in logs if log.calls))
    found = Finding(Outcome.INCONCLUSIVE, evidence, certain=False, places=places)
    if any("gloo" in log.used for log in logs):
        found = found.with_notes(notes.DumpLimit("gloo"))
    if passed:
        behind, ahead = tuple(history.yet_to_call(passed[0])), tuple(call.rank for call in passed)
        found = found.with_notes(notes.DumpEndsEarly(behind, passed[0].op, ahead))
    return found


def _waiters(pending: Pending, but_for: Sequence[int] = ()) -> Waiters:
    calls = {rank: call for rank, call in pending.calls.items() if rank not in but_for}
    return Waiters(tuple(calls), next(iter(calls.values())))
