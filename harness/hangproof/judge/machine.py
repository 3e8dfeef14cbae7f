"""The ranks agree, and their devices do not get going."""

from __future__ import annotations

from hangproof import frameworks
from hangproof.judge import stalls, waiting
from hangproof.judge.explaining import name_call, places_of
from hangproof.model.diagnosis import Diagnosis, Ending
from hangproof.model.frames import innermost_user_frame
from hangproof.model.history import Call, History, State
from hangproof.model.verdict import Cause, Outcome
from hangproof.model.wording import name_ranks

RUN_THE_DOCTOR = "run `hangproof doctor`, which tries NCCL again with peer-to-peer off."
_OWN_DEVICE = (
    'use torch.device("cuda", int(os.environ["LOCAL_RANK"])) for the model and the data, '
    "and pass it to torch.cuda.set_device first."
)


def first_calls(history: History) -> dict[int, Call]:
    """For each rank that is connecting its default group, or is in its first collective, that call."""
    found = {}
    for rank, log in history.ranks.items():
        waited = [wait.call for wait in log.waits.values() if wait.call.op == "init_process_group"]
        connecting = next((call for call, _ in log.placements if call in waited), None)
        if not log.gone and (call := connecting or log.starting):
            found[rank] = call
    return found


def first_collective(history: History, ending: Ending) -> Diagnosis | None:
    if ending.reason not in ("stall", "timeout") or history.absent:
        return None
    if waiting.unanswered_messages(history):
        return None  # the collective may only be queued behind one
    calls = first_calls(history)
    for call in calls.values():
        slot = history.slot(call.group, call.index)
        if not all(rank in calls and calls[rank] is slot.get(rank) for rank in call.group.members):
            continue
        if meetings := _meetings_apart(history, call):
            return stalls.rendezvous(history, meetings, ending)
        backend = _name_backend(call)
        what = f"the first {backend} collective" if call.group.backend else f"where {backend} connects"
        at_limit = ending.reason == "timeout"
        summary = (
            f"{name_ranks(slot)} agreed on {name_call(call)}, {what}, but it "
            f"{'had not finished at the limit of' if at_limit else 'did not finish in'} {ending.seconds:g} s"
        )
        return Diagnosis(
            Outcome.TIMEOUT if at_limit else Outcome.HANG,
            Cause.TIME_LIMIT if at_limit else Cause.STALLED_COLLECTIVE,
            False,
            summary,
            places=places_of((rank, own.site.user_frame) for rank, own in sorted(slot.items())),
            explanation="Nothing has passed between the devices yet. That is often the machine, and not the code.",
            fix=RUN_THE_DOCTOR,
        )
    return None


def shared_device(history: History, ending: Ending) -> Diagnosis | None:
    """Only where the group then failed to connect: NCCL lets ranks share in ways that we cannot all know."""
    logs = history.ranks.values()
    refused = {
        log.rank: log.failure for log in logs if log.failure and frameworks.is_shared_device(log.failure)
    }
    users: dict[object, dict[int, Call]] = {}
    for call, device in (placement for log in logs for placement in log.placements):
        if device and call.state in (State.CALLED, State.FAILED):
            users.setdefault((call.group, device), {})[call.rank] = call
    sharing = {rank: call for calls in users.values() if len(calls) > 1 for rank, call in calls.items()}
    hung = ending.reason == "stall" and not any(waiting.missing_ranks(history, c) for c in sharing.values())
    if not (refused or (sharing and hung)):
        return None
    lines = [(rank, call.site.user_frame) for rank, call in sorted(sharing.items())]
    lines += [(rank, innermost_user_frame(raised.stack)) for rank, raised in refused.items()]
    culprits = tuple(sorted(sharing or refused))
    return Diagnosis(
        Outcome.CRASH if refused else Outcome.HANG,
        Cause.SHARED_DEVICE,
        bool(refused),
        f"{name_ranks(culprits)} {'picked the same device' if len(culprits) > 1 else 'picked a device in use'}",
        culprits,
        places_of(lines),
        "Each rank of a group needs a GPU of its own. `cuda` without an index is GPU 0 on every rank.",
        _OWN_DEVICE,
    )


def _meetings_apart(history: History, call: Call) -> dict[int, Call]:
    """A file store waits for nobody, so ranks that name different files get as far as connecting."""
    inits = {
        rank: earlier
        for rank in call.group.members
        for earlier in history.ranks[rank].calls
        if earlier.op == "init_process_group"
    }
    files = {init.site.label for init in inits.values() if init.site.label.startswith("/")}
    return inits if call.state == State.CALLED and len(files) > 1 else {}


def _name_backend(call: Call) -> str:
    return "NCCL" if call.group.backend == "nccl" else call.group.backend or "the backend"
