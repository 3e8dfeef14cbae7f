"""NCCL's start-up failures: the ranks agree on their first call, and their devices do not get going."""

from __future__ import annotations

from hangproof import frameworks
from hangproof.judge import stalls
from hangproof.judge.places import call_lines, places_of
from hangproof.judge.proofs import wait_graph
from hangproof.model import causes
from hangproof.model.ending import Ending
from hangproof.model.findings import Finding
from hangproof.model.frames import innermost_user_frame
from hangproof.model.history import Call, History, State
from hangproof.model.verdict import Cause, Outcome


def first_calls(history: History) -> dict[int, Call]:
    """For each rank that is connecting its default group, or is in its first collective, that call."""
    found = {}
    for rank, log in history.ranks.items():
        inits = (call for call, _ in log.placements if call.op == "init_process_group")
        connecting = next((call for call in inits if call.state == State.CALLED), None)
        if not log.gone and (call := connecting or log.starting):
            found[rank] = call
    return found


def first_collective(history: History, ending: Ending) -> Finding | None:
    """Every member is in the group's first call, and it does not finish."""
    if ending.reason not in ("stall", "timeout") or history.absent:
        return None
    if wait_graph.unanswered_p2p(history):
        return None  # the collective may only be queued behind a send or a recv
    calls = first_calls(history)
    for call in calls.values():
        paired = history.calls_at(call.group, call.seq)
        if not all(rank in calls and calls[rank] is paired.get(rank) for rank in call.group.members):
            continue
        if inits := _inits_on_different_files(history, call):
            return stalls.rendezvous(history, inits, ending)
        at_limit = ending.reason == "timeout"
        evidence = causes.FirstCollectiveStalled(
            Cause.TIME_LIMIT if at_limit else Cause.STALLED_COLLECTIVE,
            causes.Waiters(tuple(paired), call),
            ending.seconds,
        )
        places = places_of(call_lines(own for _, own in sorted(paired.items())))
        return Finding(Outcome.TIMEOUT if at_limit else Outcome.HANG, evidence, certain=False, places=places)
    return None


def shared_device(history: History, ending: Ending) -> Finding | None:
    """Ranks picked one GPU, and their group failed to connect. Sharing alone is no finding: NCCL may allow it."""
    logs = history.ranks.values()
    refused = {
        log.rank: log.failure for log in logs if log.failure and frameworks.is_shared_device(log.failure)
    }
    # A group that has picked each rank's GPU itself refuses the tensor instead, and only where they differ.
    strays = {
        log.rank: log.failure for log in logs if log.failure and frameworks.is_wrong_device(log.failure)
    }
    users: dict[object, dict[int, Call]] = {}
    for call, device in (placement for log in logs for placement in log.placements):
        if device and (strays or call.state in (State.CALLED, State.FAILED)):
            users.setdefault((call.group, device), {})[call.rank] = call
    sharing = {rank: call for calls in users.values() if len(calls) > 1 for rank, call in calls.items()}
    refused |= {rank: raised for rank, raised in strays.items() if rank in sharing}
    hung = ending.reason == "stall" and not any(
        wait_graph.missing_ranks(history, c) for c in sharing.values()
    )
    if not (refused or (sharing and hung)):
        return None
    lines = [(rank, call.site.user_frame) for rank, call in sorted(sharing.items())]
    lines += [(rank, innermost_user_frame(raised.stack)) for rank, raised in refused.items()]
    culprits = tuple(sorted(sharing or refused))
    outcome = Outcome.CRASH if refused else Outcome.HANG
    return Finding(outcome, causes.SharedDevice(culprits), bool(refused), culprits, places_of(lines))


def _inits_on_different_files(history: History, call: Call) -> dict[int, Call]:
    """A file store waits for nobody, so ranks that name different files get as far as connecting."""
    inits = {
        rank: earlier
        for rank in call.group.members
        for earlier in history.ranks[rank].calls
        if earlier.op == "init_process_group"
    }
    files = {init.site.label for init in inits.values() if init.site.label.startswith("/")}
    return inits if call.state == State.CALLED and len(files) > 1 else {}
