"""Judge ranks that each wrote down their own calls once, as Flight Recorder does.

Two calls in one slot that cannot match are proof, as ever. A call that a rank lacks is not: its snapshot may
be older than its peers'. Nor does a snapshot say whether a rank has exited, or whether a call failed.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping
from dataclasses import replace

from hangproof.judge import paths, stuck, waiting
from hangproof.judge.diagnose import diagnose
from hangproof.judge.explaining import name_call, places_of
from hangproof.judge.matching import mismatch_in
from hangproof.judge.referee import Referee
from hangproof.model.diagnosis import Diagnosis, Ending
from hangproof.model.history import Call, History, State, Wait
from hangproof.model.verdict import Cause, Outcome
from hangproof.model.wording import count_of, name_ranks

_NOT_PROVEN = (
    "each dump is of its own moment, so a rank that seems to lack a call may only have dumped earlier"
)
_ALL_AT_ONCE = "dump every rank while the job hangs, and give all the files to `hangproof explain`."
_PATTERN = 400  # calls in which to look for the number of buckets
_ONLY_LATE = (Cause.EXTRA_COLLECTIVE, Cause.SKIPPED_COLLECTIVE, Cause.UNEVEN_STEPS)


def diagnose_snapshots(history: History, timeouts: Mapping[Call, float], is_aligned: bool) -> Diagnosis:
    referee = Referee(history)
    clash_in = functools.cache(functools.partial(mismatch_in, history))
    outran = _wait_where_peers_are_missing(history, timeouts)
    if referee.mismatches():
        for call in (log.calls[-1] for log in history.ranks.values() if log.calls and not log.waits):
            if call.takes_slot and (clash := clash_in(call.group, call.index)) and clash.blocks:
                _wait_in(history, call, timeouts)  # it cannot have ended well
        found = diagnose(referee, Ending("proof"))
        return replace(found, certain=found.certain and is_aligned)
    found = _waiting(history) or _swapped(referee) or _nothing(history, outran)
    absent = f"there is no record of {name_ranks(history.absent)}"
    unsaid = [absent] if history.absent and absent not in found.summary else []
    return replace(found, certain=False, notes=(*found.notes, *unsaid))


def _wait_where_peers_are_missing(history: History, timeouts: Mapping[Call, float]) -> list[Call]:
    """gloo marks a call that timed out, or lost its peer, just as one that succeeded.

    Return the calls that a peer lacks but that were no obstacle, which shows that the peer's dump is older.
    """
    reached = {
        group: min(made.get(rank, 0) for rank in history.present(group))
        for group, made in history.made.items()
    }
    outran = []
    for log in history.ranks.values():
        calls = list(itertools.dropwhile(lambda c: not c.takes_slot or c.index < reached[c.group], log.calls))
        if not calls or calls[0].state != State.DONE:
            continue
        first = calls[0]
        later = next(iter(calls[_buckets(list(log.calls), calls) :]), None)
        if first.group.backend == "gloo" and (
            later is None or 0 < timeouts[first] <= later.time - first.time
        ):
            _wait_in(history, first, timeouts)
        else:
            outran.append(first)
    for call in outran:  # whatever it waits for now, those peers have not shown that they lack it
        history.ranks[call.rank].waits.clear()
        for later in history.ranks[call.rank].calls:
            later.state = State.DONE
    return outran


def _wait_in(history: History, call: Call, timeouts: Mapping[Call, float]) -> None:
    history.ranks[call.rank].waits = {0: Wait(call, call.site, timeouts[call], other_threads=1)}


def _buckets(everything: list[Call], calls: list[Call]) -> int:
    """How many of these last calls were started together: DDP waits only after a backward pass's last bucket."""
    first = calls[0]
    if first.site.stack[-1].function != "_engine_run_backward":
        return 1
    together = sum(1 for _ in itertools.takewhile(lambda call: call.site is first.site, calls))
    sizes = [call.count for call in everything if call.site is first.site][1:][
        -_PATTERN:
    ]  # the first pass has one
    periods = (n for n in range(1, len(sizes) // 2 + 1) if sizes[n:] == sizes[:-n])
    return min(together, next(periods, together))


def _waiting(history: History) -> Diagnosis | None:
    pending = waiting.pending_calls(history)
    if not pending:
        return None
    idle = [log for log in history.ranks.values() if not log.absent and log.rank not in pending]
    for log in idle:
        log.exiting = True  # so that the rules look for the place where it left the others
    found = stuck.diagnose_waits(history, Ending("proof"))
    for log in idle:
        log.exiting = False
    if found is None:
        return _agreed(history, pending)
    calls = history.slot(*found.divergence) if found.divergence else {}
    call = next((call for call in calls.values() if call is pending.get(call.rank)), None)
    late = sorted(history.yet_to_call(call) - pending.keys()) if call else []
    if call and late and found.cause in _ONLY_LATE and not _is_for_one_rank(history, call, late[0]):
        found = _late(history, found, call, late)
    summary = found.summary.replace("which finished without its part", "whose part is not in its dump")
    return replace(found, summary=summary, notes=(*found.notes, _NOT_PROVEN))


def _is_for_one_rank(history: History, call: Call, late: int) -> bool:
    previous = next((earlier.site.stack for earlier in reversed(history.ranks[late].calls)), ())
    guard = paths.guard(history.sources, call.site.stack, previous)
    return bool(guard and guard[1].special and len(history.slot(call.group, call.index)) == 1)


def _late(history: History, found: Diagnosis, call: Call, late: list[int]) -> Diagnosis:
    waiters, previous = name_ranks(history.slot(call.group, call.index)), history.ranks[late[0]].calls
    lines = [call.site.user_frame, previous[-1].site.user_frame if previous else None]
    return replace(
        found,
        cause=Cause.STALLED_RANK,
        summary=f"{name_ranks(late)} never reached the {name_call(call)} that {waiters} waited in",
        culprits=tuple(late),
        places=places_of((late[0], frame) for frame in lines),
        explanation="A dump does not show whether a rank skipped this call, ended, or is stuck before it.",
        fix=f"look at the output and the stack of rank {late[0]}, or run the job under `hangproof watch`.",
        notes=(),
    )


def _agreed(history: History, pending: Mapping[int, Call]) -> Diagnosis | None:
    """No rank with a dump lacks a call. gloo marks a call as ended only some time after it has returned."""
    held = {
        rank: call
        for rank, call in pending.items()
        if call.takes_slot
        and all(c.state != State.DONE for c in history.slot(call.group, call.index).values())
    }
    if not held:
        return None
    call = next(iter(held.values()))
    places = places_of((rank, call.site.user_frame) for rank, call in held.items())
    summary = f"{name_ranks(history.slot(call.group, call.index))} waited in {name_call(call)}"
    if absent := [rank for rank in call.group.members if history.ranks[rank].absent]:
        summary += f", and there is no record of {name_ranks(absent)}"
        fix = (
            "a rank that wrote no dump has often died, or is stuck outside a collective: look at its output."
        )
        return Diagnosis(Outcome.HANG, Cause.MISSING_RECORD, False, summary, tuple(absent), places, fix=fix)
    summary += ", which no rank is known to lack"
    if call.group.backend == "gloo":
        return Diagnosis(
            Outcome.INCONCLUSIVE, Cause.MISSING_RECORD, False, summary, (), places, fix=_ALL_AT_ONCE
        )
    fix = "check the network and the devices."
    return Diagnosis(Outcome.HANG, Cause.STALLED_COLLECTIVE, False, summary, places=places, fix=fix)


def _swapped(referee: Referee) -> Diagnosis | None:
    """Only the source tells calls in another order from ranks that take turns."""
    frames = [call.site.user_frame for call in referee.first_swap() or ()]
    if frames and all(frame and referee.history.sources.text(frame.file, frame.line) for frame in frames):
        return replace(diagnose(referee, Ending("exited")), notes=())
    return None


def _nothing(history: History, outran: list[Call]) -> Diagnosis:
    recorded = [log for log in history.ranks.values() if not log.absent]
    most = max(log.collectives for log in recorded)
    summary = f"the dumps of {name_ranks(log.rank for log in recorded)} show no divergence"
    summary += f" in {count_of(most, 'collective')}"
    summary += f", and there is no record of {name_ranks(history.absent)}" if history.absent else ""
    notes = ["gloo's dumps do not show sends and receives, or whether a call timed out"] * any(
        "gloo" in log.used for log in recorded
    )
    if outran:
        behind = name_ranks(history.yet_to_call(outran[0]))
        notes.append(
            f"the record of {behind} ends before a {outran[0].op} that {name_ranks(c.rank for c in outran)} "
            "got past: that dump is older, or the errors were caught"
        )
    places = places_of((log.rank, log.calls[-1].site.user_frame) for log in recorded if log.calls)
    return Diagnosis(
        Outcome.INCONCLUSIVE,
        Cause.MISSING_RECORD,
        False,
        summary,
        places=places,
        fix=_ALL_AT_ONCE,
        notes=tuple(notes),
    )
