"""Judge a job by its ranks' stacks alone.

Stacks show where the ranks are, and not how they got there. So nothing here is certain, and a rank is named
only where it stands out: it is outside the collective that the others wait in, or under a condition on the rank,
or apart from most of the job.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from hangproof import frameworks
from hangproof.judge import stack_states
from hangproof.judge.blame import control_flow
from hangproof.judge.blocked_on import blocker_at
from hangproof.judge.places import Candidate, current_lines, places_of
from hangproof.judge.stack_states import BACKWARD, DESTROY
from hangproof.model import attached
from hangproof.model.attached import Alike, Doing, State
from hangproof.model.causes import Cause, OnStacks
from hangproof.model.findings import Finding
from hangproof.model.frames import Frame, Stack, innermost_user_frame, user_frames
from hangproof.model.history import History
from hangproof.model.operations import FORMING_OPS, P2P_OPS
from hangproof.model.verdict import Outcome

HELD = (Doing.BLOCKED, Doing.STORE, Doing.POLLING, Doing.STOPPED)
LEFT = (Doing.EXITING, Doing.EXITED)
_WAITING = (Doing.COLLECTIVE, Doing.DEVICE)
_NAMES_A_GROUP = re.compile(r"[^#]*\bgroup\s*=")


def diagnose_stacks(history: History) -> Finding:
    """For one sample of each rank that is not `absent`, from someone who says that the job hung."""
    logs = [log for log in history.ranks.values() if log.main_stack or log.gone]
    states = {log.rank: stack_states.state_of(log, history.sources) for log in logs}
    states |= {rank: states[rank]._replace(doing=Doing.BLOCKED) for rank in _outside(history, states)}
    sets = stack_states.in_sets(states)
    doings = {each.state.doing for each in sets}
    is_odd = any(each.state.doing in HELD and _is_a_minority(history, each, sets) for each in sets)
    # At any moment, a job that works has ranks in `backward`, and others a little ahead of those.
    is_in_a_call = any(each.state.doing == Doing.COLLECTIVE and each.state.op != BACKWARD for each in sets)
    if doings and (is_odd or is_in_a_call or (doings & {*HELD, *LEFT} and doings & {*_WAITING})):
        if len(sets) > 1 or _all_send_or_receive(history, sets[0]):
            return diagnose_standstill(history, states)
        return _together(history, sets[0], Outcome.INCONCLUSIVE)
    return cannot_tell(sets)


def diagnose_standstill(history: History, states: Mapping[int, State]) -> Finding:
    """For a job that is taken to stand still. `states` has the ranks that were seen."""
    sets = stack_states.in_sets(states)
    if held := [each for each in sets if each.state.doing in HELD]:
        return _held_up(history, held, sets)
    exiting = [each for each in sets if each.state.doing == Doing.EXITING]
    if exiting and all(each.state.doing in LEFT or each.state.op == DESTROY for each in sets):
        return _held_up(history, exiting, sets)
    if not any(each.state.doing in _WAITING for each in sets):
        return cannot_tell(sets)
    if len(sets) > 1:
        return _apart(history, sets)
    is_whole = len(sets[0].ranks) == len(history.ranks)
    return _together(history, sets[0], Outcome.HANG if is_whole else Outcome.INCONCLUSIVE)


def cannot_tell(sets: Sequence[Alike]) -> Finding:
    evidence = OnStacks(Cause.MISSING_RECORD, attached.CannotTell(tuple(sets)), is_observed=True)
    return Finding(Outcome.INCONCLUSIVE, evidence, certain=False, places=places_of(lines_of(sets)))


def lines_of(sets: Sequence[Alike]) -> list[Candidate]:
    return [(each.ranks[0], innermost_user_frame(each.state.stack)) for each in sets]


def _outside(history: History, states: Mapping[int, State]) -> list[int]:
    """The ranks on a line that does not show what it waits for, where the others show that it is no collective.

    Under NCCL a host goes on after its call, and waits at any later line that uses the GPU.
    """
    sets = stack_states.in_sets(states)
    calls = [each for each in sets if each.state.doing == Doing.COLLECTIVE]
    if len(calls) != 1:
        return []
    op = calls[0].state.op
    blocks_in_calls = history.backends == ["gloo"] or op in (
        "all_reduce",
        "broadcast",
        "all_gather",
        *FORMING_OPS,
    )
    unknown = [each for each in sets if each.state.doing == Doing.UNKNOWN]
    return [
        rank
        for each in unknown
        if each.state.stack[-1].library not in ("torch", "generated")
        and ((blocks_in_calls and len(unknown) == 1) or _is_a_minority(history, each, sets))
        for rank in each.ranks
    ]


def _held_up(history: History, held: list[Alike], sets: list[Alike]) -> Finding:
    rest = [each for each in sets if each not in held]
    # A rank that waits for a key, or polls, may be waiting for one that is blocked.
    held.sort(key=lambda each: each.state.doing in (Doing.STORE, Doing.POLLING))
    first = [each for each in held if each.state.doing in (Doing.BLOCKED, Doing.STOPPED)] or held
    ranks = tuple(sorted(rank for each in first for rank in each.ranks))
    is_everyone = not rest and len(first) == len(held) and held[0].state.doing != Doing.EXITING

    threads = (entry for each in rest for rank in each.ranks for entry in history.ranks[rank].stacks[1:])
    frames = (innermost_user_frame(entry.stack) for entry in threads)
    usual = {(frame.file, frame.function) for frame in frames if frame}
    lines = [line for rank in ranks for line in current_lines(history.ranks[rank], usual)]
    places = places_of(lines + lines_of(rest))

    blocker = blocker_at(history, places[0]) if places else None
    causes = {Doing.STORE: Cause.STORE_WAIT, Doing.EXITING: Cause.BLOCKED_EXIT}
    found = attached.HeldUp((*held, *rest), blocker)
    evidence = OnStacks(causes.get(held[0].state.doing, Cause.STALLED_RANK), found, is_observed=True)
    return Finding(Outcome.HANG, evidence, False, () if is_everyone else ranks, places)


def _together(history: History, everyone: Alike, outcome: Outcome) -> Finding:
    unseen, op = tuple(rank for rank in history.ranks if rank not in everyone.ranks), everyone.state.op
    cause, culprits = Cause.MISSING_RECORD if unseen else Cause.STALLED_COLLECTIVE, tuple[int, ...]()
    if _all_send_or_receive(history, everyone):
        cause, culprits = Cause.UNMATCHED_MESSAGE, everyone.ranks
    elif op == "init_process_group":
        cause, culprits = Cause.RENDEZVOUS, everyone.ranks if outcome == Outcome.HANG else ()
    queued = everyone.state.queued
    evidence = OnStacks(cause, attached.Together((everyone,), unseen), is_observed=not queued)
    return Finding(
        outcome, evidence, False, culprits, places_of([(everyone.ranks[0], queued), *lines_of([everyone])])
    )


def _apart(history: History, sets: list[Alike]) -> Finding:
    conditions = {each: _condition_on_the_rank(history, each, sets) for each in sets}
    guarded = [each for each in sets if conditions[each]]
    ops = {each.state.op for each in sets}
    cause = Cause.DIFFERENT_COLLECTIVES
    if ops & P2P_OPS:  # the two ends of a message are on different lines by design
        cause, odd = Cause.UNMATCHED_MESSAGE, None
    elif len(guarded) == 1 and 2 * len(guarded[0].ranks) <= sum(len(each.ranks) for each in sets):
        cause, odd = Cause.EXTRA_COLLECTIVE, guarded[0]
    else:
        stands_out = len(sets) == 2 and _is_a_minority(history, sets[0], sets)
        odd = sets[0] if stands_out and not _parted_in_a_framework(*sets) else None
    if any(each.state.doing in LEFT for each in sets) and cause == Cause.DIFFERENT_COLLECTIVES:
        cause = Cause.SKIPPED_COLLECTIVE
    elif ops & {"new_group", "split_group"}:
        cause = Cause.GROUP_MISMATCH

    ordered = sorted(sets, key=lambda each: (each is not odd, *_likeliest_first(each, conditions[each])))
    condition = conditions[odd] if odd else None
    evidence = OnStacks(cause, attached.Apart(tuple(ordered), condition), is_observed=False)
    queued = [] if odd else [(each.ranks[0], each.state.queued) for each in ordered]
    places = places_of(queued + lines_of(ordered))
    return Finding(Outcome.HANG, evidence, False, odd.ranks if odd else (), places)


def _likeliest_first(these: Alike, condition: Frame | None) -> tuple[bool, bool, int, int]:
    """The call that has no partner is more often deep in the user's code, and before the one that the others make."""
    frames = user_frames(these.state.stack)
    return these.state.doing in LEFT, condition is None, -len(frames), frames[-1].line if frames else 0


def _condition_on_the_rank(history: History, these: Alike, sets: Sequence[Alike]) -> Frame | None:
    """One that these ranks are under, and none of the others."""
    stack, sources = these.state.stack, history.sources
    if (these.state.doing != Doing.COLLECTIVE and not these.state.queued) or these.state.op == DESTROY:
        return None
    if any(_NAMES_A_GROUP.match(sources.text(f.file, f.line) or "") for f in user_frames(stack)[-1:]):
        return None  # only its members are meant to call
    others = [each.state.stack for each in sets if each is not these]
    passed = {frame for other in others for frame in _rank_conditions(history, other)}
    for frame in _rank_conditions(history, stack):
        # A context manager that lets one rank go first has a barrier on each side of the `yield`.
        takes_turns = frame.function == user_frames(stack)[-1].function and these.state.op == "barrier"
        if frame not in passed and not (
            takes_turns and sources.function(user_frames(stack)[-1]).runs_callers_code
        ):
            return frame
    return None


def _rank_conditions(history: History, stack: Stack) -> list[Frame]:
    found: list[Frame] = []
    for depth, frame in enumerate(stack):
        if frameworks.runs_on_one_rank(frame):
            found += user_frames(stack[depth:])[:1]
        elif not frame.library:
            controls = history.sources.controls(frame)
            found += [
                frame._replace(line=c.header) for c in controls if c.is_about_rank and c.exit != "raise"
            ]
    return found


def _parted_in_a_framework(one: Alike, other: Alike) -> bool:
    """A framework may itself send one rank another way, for a value that differs between the ranks."""
    stacks = [user_frames(each.state.stack) for each in (one, other)]
    return control_flow.parting(*stacks).depth == len(stacks[0]) == len(stacks[1])


def _is_a_minority(history: History, these: Alike, sets: Sequence[Alike]) -> bool:
    """Whether another set has most of the job's ranks, with those that were not seen."""
    return any(2 * len(each.ranks) > len(history.ranks) for each in sets if each is not these)


def _all_send_or_receive(history: History, these: Alike) -> bool:
    return these.state.op in P2P_OPS and len(these.ranks) == len(history.ranks)
