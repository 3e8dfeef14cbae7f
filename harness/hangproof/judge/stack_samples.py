"""Judge a job that `attach` has watched for a moment."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from hangproof.judge import queued_calls, stack_motion, stack_states, stacks_only
from hangproof.judge.places import places_of
from hangproof.judge.stack_states import BACKWARD, DESTROY
from hangproof.model import attached
from hangproof.model.attached import Alike, Differs, Doing, NoDumpReason, Snapshot, State, Value
from hangproof.model.causes import Cause, OnStacks
from hangproof.model.findings import Finding
from hangproof.model.frames import Frame
from hangproof.model.history import History, RankLog
from hangproof.model.operations import P2P_OPS
from hangproof.model.source import Sources
from hangproof.model.verdict import Outcome

_MOST_VALUES = 5
_MOVING = (Doing.WORKING, Doing.SLEEPING, Doing.TIMING_OUT)


def history_of(snapshot: Snapshot, sources: Sources) -> History:
    logs = {
        rank: RankLog(rank, absent=rank not in snapshot.exited, gone=rank in snapshot.exited)
        for rank in range(snapshot.world_size)
    }
    logs |= {rank: stack_motion.log_of(sample, sources) for rank, sample in snapshot.ranks.items()}
    return History(logs, sources)


def states_of(snapshot: Snapshot, sources: Sources) -> dict[int, State]:
    states = stack_motion.states_of(snapshot.ranks, sources)
    for rank, state in states.items():
        if snapshot.ranks[rank].has_gpu and (state.doing == Doing.DEVICE or state.op in ("barrier", DESTROY)):
            states[rank] = state._replace(queued=queued_calls.for_some_ranks(state.stack, sources))
    return states | dict.fromkeys(snapshot.exited, State(Doing.EXITED))


def diagnose_samples(history: History, snapshot: Snapshot) -> Finding:
    states = states_of(snapshot, history.sources)
    sets = stack_states.in_sets(states)
    if any(each.state.doing in _MOVING for each in sets):
        return _working(history, snapshot, sets)
    if _may_only_be_slow(history, snapshot, sets):
        return stacks_only.cannot_tell(sets)
    found = stacks_only.diagnose_standstill(history, states)
    # Ranks in different calls may all be waiting for one that works on another node.
    if history.absent and found.outcome == Outcome.HANG and not found.culprits:
        return stacks_only.cannot_tell(sets)
    # The order in which ranks started gives their numbers only if all are there.
    return replace(found, culprits=()) if snapshot.is_numbered_by_start and history.absent else found


def unsafe_to_inject(snapshot: Snapshot, sources: Sources) -> dict[int, NoDumpReason]:
    """The ranks that are not safely blocked."""
    if any(sample.main.has_moved for sample in snapshot.ranks.values()):
        return dict.fromkeys(snapshot.ranks, "job is working")
    refused: dict[int, NoDumpReason] = {}
    for rank, state in stack_motion.states_of(snapshot.ranks, sources).items():
        if state.doing in _MOVING:
            return dict.fromkeys(snapshot.ranks, "job is working")
        if state.doing == Doing.STOPPED or not snapshot.ranks[rank].main.stack:
            refused[rank] = "not blocked"
        elif any(thread.holds_gil for thread in snapshot.ranks[rank].threads if thread.kind != "child"):
            refused[rank] = "GIL is held"
    return refused


def differing_values(snapshot: Snapshot) -> list[Differs]:
    """The variables that have different values in one function, the innermost first. Not the rank's own number."""
    found: dict[tuple[str, str, str], tuple[int, Frame, dict[int, Value]]] = {}
    for rank, sample in snapshot.ranks.items():
        for depth, name, value in sample.values:
            frame = sample.main.stack[depth]
            found.setdefault((frame.file, frame.function, name), (depth, frame, {}))[2][rank] = value
    differing = [
        (len(set(map(repr, values.values()))), -depth, Differs(name, frame, values))
        for (_, _, name), (depth, frame, values) in found.items()
        if len(set(map(repr, values.values()))) > 1 and not _is_the_rank(values, snapshot)
    ]
    return [each for *_, each in sorted(differing, key=lambda each: each[:2])][:_MOST_VALUES]


def _is_the_rank(values: Mapping[int, Value], snapshot: Snapshot) -> bool:
    """Its number in the job, or on its node."""
    first: dict[str, int] = {}
    for rank, sample in sorted(snapshot.ranks.items()):
        first.setdefault(sample.host, rank)
    numbers = ((value, (rank, rank - first[snapshot.ranks[rank].host])) for rank, value in values.items())
    return all(type(value) is int and value in own for value, own in numbers)


def _working(history: History, snapshot: Snapshot, sets: list[Alike]) -> Finding:
    sets.sort(key=lambda each: (each.state.doing != Doing.WORKING, each.state.doing not in _MOVING))
    is_asleep = sets[0].state.doing == Doing.SLEEPING
    wakes_in = (
        stack_motion.seconds_to_wake(snapshot.ranks[sets[0].ranks[0]], history.sources) if is_asleep else None
    )
    evidence = OnStacks(Cause.MISSING_RECORD, attached.Working(tuple(sets), wakes_in), is_observed=True)
    return Finding(
        Outcome.INCONCLUSIVE, evidence, certain=False, places=places_of(stacks_only.lines_of(sets))
    )


def _may_only_be_slow(history: History, snapshot: Snapshot, sets: list[Alike]) -> bool:
    """Whether a job that works can stand still like this."""
    doings = {each.state.doing for each in sets}
    if doings <= {Doing.POLLING} or doings <= {
        Doing.STOPPED
    }:  # it waits for something outside, or is suspended
        return True
    if history.absent and doings & {Doing.POLLING, Doing.STORE} and Doing.BLOCKED not in doings:
        return True
    if doings & {Doing.DEVICE, Doing.UNKNOWN} and doings & {Doing.POLLING, Doing.STORE}:
        return True
    if doings & {*stacks_only.HELD} or not any(sample.has_gpu for sample in snapshot.ranks.values()):
        return False
    # A host waits in the same way for a long kernel, and for a collective that cannot finish.
    if any(each.state.queued for each in sets):
        return False
    if len(sets) == 1:
        op = sets[0].state.op
        return not history.absent and op not in P2P_OPS and op != "init_process_group"
    return Doing.DEVICE in doings or all(each.state.op == BACKWARD for each in sets)
