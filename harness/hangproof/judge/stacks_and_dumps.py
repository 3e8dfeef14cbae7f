"""Judge the Flight Recorder dumps of live ranks, together with their stacks.

The dumps show the calls that led here. The stacks show what no dump can: that a rank which lacks a call is not
on its way to it.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace

from hangproof import frameworks
from hangproof.judge import flight_recorder
from hangproof.judge.blame import alignment, control_flow, divergence
from hangproof.judge.blame.finding import finding_of
from hangproof.judge.dump_waits import Progress, Waits
from hangproof.judge.proofs import matching
from hangproof.judge.stack_states import DESTROY, in_sets
from hangproof.judge.stacks_only import LEFT, cannot_tell
from hangproof.model import attached, causes, notes
from hangproof.model.attached import Doing, State
from hangproof.model.causes import Cause
from hangproof.model.findings import Finding
from hangproof.model.history import History
from hangproof.model.operations import FORMING_OPS, P2P_OPS
from hangproof.model.verdict import Outcome

_OVER_KEYS = re.compile(r"^[^#]*\bfor\b.*\.(items|keys|values)\(\)")
# The ranks stood still while they were dumped.
_OF_MOVING_RANKS = (notes.DumpLimit("not simultaneous"), notes.DumpLimit("marked late"))


def diagnose_both(
    history: History, progress: Progress, states: Mapping[int, State], by_stacks: Finding
) -> Finding | None:
    """None if these dumps add nothing to what the stacks show."""
    found = flight_recorder.diagnose_dumps(history, progress)
    found = replace(found, notes=tuple(note for note in found.notes if note not in _OF_MOVING_RANKS))
    found = _from_unlike_modules(history, found) or _over_keys(history, found) or found
    evidence = by_stacks.evidence
    is_held_up = isinstance(evidence, causes.OnStacks) and isinstance(evidence.found, attached.HeldUp)
    if found.outcome == Outcome.DESYNC:  # the calls went through, with wrong numbers
        if is_held_up:
            return by_stacks.with_notes(notes.AlsoFound(found.evidence))
        is_stuck = by_stacks.outcome == Outcome.HANG or any(history.open_waits())
        return replace(found, outcome=Outcome.HANG) if is_stuck else found
    if matching.mismatches(history):
        # They did not skip their peers' call: they are in one of their own, under a condition on the rank.
        causes_found = (found.cause, by_stacks.cause)
        if (
            causes_found == (Cause.SKIPPED_COLLECTIVE, Cause.EXTRA_COLLECTIVE)
            and found.culprits == by_stacks.culprits
        ):
            return replace(by_stacks, certain=found.certain, divergence=found.divergence)
        return found
    if is_held_up or history.absent:
        return None
    if found.outcome != Outcome.HANG or isinstance(found.evidence, causes.DumpsAgreeOnWait):
        return _without_a_guess(history, states)  # dumps agree behind a long kernel too

    waits = Waits(history, progress)
    idle = {rank for pending in waits.pending for rank in pending.lacking} - waits.queues.keys()
    if any(states[rank].doing in (Doing.DEVICE, Doing.UNKNOWN) for rank in idle):
        return _without_a_guess(
            history, states
        )  # it waits for no collective, so it computes, and may yet come
    if any(states[rank].op in (*FORMING_OPS, *P2P_OPS) for rank in idle):
        return None  # it waits in a call that this recorder does not hold
    match found.evidence:
        case causes.NeverReached(late, waiters) if idle.issuperset(late):
            if all(states[rank].doing in LEFT or states[rank].op == DESTROY for rank in late):
                traced = divergence.trace(history, waiters.call, late[0], dict.fromkeys(late))
                return finding_of(*traced, Outcome.HANG, certain=False)
            return None  # it waits in a call of another backend, or for its group to connect
        case _:
            return found


def _without_a_guess(history: History, states: Mapping[int, State]) -> Finding | None:
    """The source may have suggested that a GPU is in a collective which only some ranks made. The dumps deny it."""
    spinning = (state.doing == Doing.DEVICE or state.op in ("barrier", DESTROY) for state in states.values())
    is_a_guess = all(spinning) and any(state.queued for state in states.values())
    return cannot_tell(in_sets(states)) if is_a_guess and history.backends != ["gloo"] else None


def _from_unlike_modules(history: History, found: Finding) -> Finding | None:
    """Sharded modules of one size pair silently, and a dump does not name them. But their stacks may differ.

    So where the ranks stopped in FSDP, they parted at the first of its calls that they made from different places.
    """
    diverged = found.evidence
    if not isinstance(diverged, causes.Diverged) or not frameworks.needs_same_label(diverged.call.site.stack):
        return None
    call, peer = diverged.call, diverged.others[0]
    for one, other in zip(*alignment.sequences(history, call.group, (call.rank, peer)), strict=False):
        stacks = one.site.stack, other.site.stack
        is_unlike = one.site.identity != other.site.identity and all(map(frameworks.needs_same_label, stacks))
        if one.seq < call.seq and is_unlike and not control_flow.are_alternatives(history.sources, *stacks):
            return finding_of(*divergence.trace(history, one, peer, {}), found.outcome, found.certain)
    return None


def _over_keys(history: History, found: Finding) -> Finding | None:
    """In a loop over a dictionary, a rank is as likely to have a key more as a key less. Only a minority tells."""
    diverged, loop = found.evidence, found.decision
    if not isinstance(diverged, causes.Diverged) or loop is None or loop.kind != "loop":
        return None
    if not _OVER_KEYS.search(history.sources.text(loop.frame.file, loop.frame.line) or ""):
        return None
    fewer, more = sorted((diverged.callers, diverged.others), key=len)
    return replace(found, culprits=fewer if len(fewer) < len(more) else ())
