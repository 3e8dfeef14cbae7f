"""Judge ranks that each wrote down their own calls once, as Flight Recorder does.

Two paired calls that cannot match are proof, as ever. A call that a rank lacks is not: its dump may be older
than its peers'. Nor does a dump say whether a rank has exited, or whether a call failed.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hangproof.judge import deadlocks
from hangproof.judge.blame import alignment, likely_fork
from hangproof.judge.blame.rank_set import RankSet
from hangproof.judge.diagnose import diagnose
from hangproof.judge.places import call_lines, places_of
from hangproof.judge.proofs import matching, wait_graph
from hangproof.model import causes, notes
from hangproof.model.causes import Cause, Waiters
from hangproof.model.ending import Ending
from hangproof.model.findings import Finding
from hangproof.model.history import Call, History, State
from hangproof.model.verdict import Outcome

_MAY_ONLY_BE_LATE = (Cause.EXTRA_COLLECTIVE, Cause.SKIPPED_COLLECTIVE, Cause.UNEVEN_STEPS)


def diagnose_dumps(history: History, is_aligned: bool, passed_without_peers: Sequence[Call]) -> Finding:
    """`is_aligned` says that the pairing of the calls is sure. The last are calls that ended, yet a peer lacks."""
    if matching.mismatches(history):
        found = diagnose(history, Ending("proof"))
        return replace(found, certain=found.certain and is_aligned)
    found = _waiting(history) or _reordered(history) or _nothing(history, passed_without_peers)
    evidence, absent = found.evidence, tuple(history.absent)
    names_absent = (
        isinstance(evidence, causes.DumpsAgree | causes.DumpsAgreeOnWait) and evidence.missing == absent
    )
    if absent and not names_absent:
        found = found.with_notes(notes.NoRecord(history.absent_nodes))
    return replace(found, certain=False)


def _waiting(history: History) -> Finding | None:
    pending = wait_graph.pending_calls(history)
    if not pending:
        return None
    found = deadlocks.diagnose(history, Ending("proof"), idle_ranks_left=True)
    if found is None:
        return _agreed(history, list(pending.values()))
    calls = history.calls_at(*found.divergence) if found.divergence else {}
    call = next((call for call in calls.values() if call is pending.get(call.rank)), None)
    late = tuple(sorted(history.yet_to_call(call) - pending.keys())) if call else ()
    if call and late and found.cause in _MAY_ONLY_BE_LATE and not _is_for_one_rank(history, call, late[0]):
        found = _late(history, found, call, late)
    elif isinstance(found.evidence, causes.UnansweredP2P):
        found = replace(found, evidence=replace(found.evidence, peer_exited=False))
    return found.with_notes(notes.DumpLimit("not simultaneous"))


def _is_for_one_rank(history: History, call: Call, late: int) -> bool:
    """Whether one rank made the call, under a condition on the rank."""
    calls = history.ranks[late].calls
    callers, others = RankSet(history, (call.rank,), call.rank, call), RankSet(history, (late,), late, None)
    fork = likely_fork.around_call(callers, replace(others, call=calls[-1] if calls else None))
    return bool(fork and fork.control.is_about_rank and len(history.calls_at(call.group, call.seq)) == 1)


def _late(history: History, found: Finding, call: Call, late: tuple[int, ...]) -> Finding:
    calls = history.ranks[late[0]].calls
    lines = [call.site.user_frame, calls[-1].site.user_frame if calls else None]
    evidence = causes.NeverReached(late, _callers_of(history, call))
    places = places_of((late[0], frame) for frame in lines)
    return replace(found, evidence=evidence, culprits=late, places=places, notes=())


def _agreed(history: History, pending: list[Call]) -> Finding | None:
    """No rank with a dump lacks a call. gloo marks a call as ended only some time after it has returned."""

    def is_open_everywhere(call: Call) -> bool:
        return all(other.state != State.DONE for other in history.calls_at(call.group, call.seq).values())

    held = [call for call in pending if call.is_collective and is_open_everywhere(call)]
    if not held:
        return None
    waiters, group, places = _callers_of(history, held[0]), held[0].group, places_of(call_lines(held))
    absent = tuple(rank for rank in group.members if history.ranks[rank].absent)
    if absent or group.backend == "gloo":
        evidence = causes.DumpsAgreeOnWait(Cause.MISSING_RECORD, waiters, absent)
        return Finding(Outcome.HANG if absent else Outcome.INCONCLUSIVE, evidence, False, absent, places)
    evidence = causes.DumpsAgreeOnWait(Cause.STALLED_COLLECTIVE, waiters, ())
    return Finding(Outcome.HANG, evidence, certain=False, places=places)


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


def _callers_of(history: History, call: Call) -> Waiters:
    return Waiters(tuple(history.calls_at(call.group, call.seq)), call)
