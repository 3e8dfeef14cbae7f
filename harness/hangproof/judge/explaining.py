"""Put a divergence into the user's terms."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from hangproof import frameworks
from hangproof.judge import paths, swallowing
from hangproof.judge.blame import Blame, Camp
from hangproof.judge.matching import difference
from hangproof.model.diagnosis import Diagnosis, Place, Slot
from hangproof.model.frames import Frame, innermost_user_frame, user_frames
from hangproof.model.history import Call, CallSite, Firing
from hangproof.model.operations import FORMING_OPS, MESSAGE_OPS, UNKNOWN, Raised
from hangproof.model.verdict import Cause, Outcome
from hangproof.model.wording import count_of, name_ranks

_FIXES = {
    Cause.EXTRA_COLLECTIVE: "make the call on every rank, outside the condition, or on none.",
    Cause.SKIPPED_COLLECTIVE: "have the ranks agree on whether to skip it (all_reduce a flag), or never skip it.",
    Cause.UNEVEN_STEPS: "give every rank the same number of steps, and stop on all ranks together. "
    "Plain DDP can also run the loop under `model.join()`.",
    Cause.DIFFERENT_COLLECTIVES: "make the same collectives, in the same order, in every branch.",
    Cause.REORDERED_COLLECTIVES: "make the calls in one order on every rank; sort any names that you loop over.",
    Cause.ARGUMENT_MISMATCH: "pass the same arguments on every rank. Pad tensors whose sizes differ.",
    Cause.HIDDEN_EXCEPTION: "fix the exception, and make no collective while one is in flight on some ranks only.",
    Cause.SHARED_GROUP: "give the background thread a process group of its own (dist.new_group).",
    Cause.GROUP_MISMATCH: "call new_group for every group on every rank, members or not, in the same order.",
}


def explain(blame: Blame, slot: Slot | None, outcome: Outcome, certain: bool) -> Diagnosis:
    call, answer = blame.callers.call, blame.others.call
    assert call is not None
    hidden = _hidden(blame)
    fix = _FIXES[blame.cause]
    if hidden and blame.cause in (
        Cause.EXTRA_COLLECTIVE,
        Cause.SKIPPED_COLLECTIVE,
        Cause.REORDERED_COLLECTIVES,
    ):
        fix = (blame.cause == Cause.SKIPPED_COLLECTIVE and hidden.fix_if_skipped) or hidden.fix
    diagnosis = Diagnosis(
        outcome,
        blame.cause,
        certain,
        _summary(blame, call, answer) + moment(call),
        blame.culprits,
        _places(blame, call, answer),
        hidden.explanation if hidden else "",
        fix,
        slot,
    )
    if blame.swallowed:
        explanation = "The exception was caught, and the rank went on without the collective."
        fix = "let the exception end the job, or have the ranks agree on skipping (all_reduce a flag)."
        return replace(diagnosis, raised=blame.swallowed, explanation=explanation, fix=fix)
    if blame.cause == Cause.HIDDEN_EXCEPTION:
        explanation = "The exception was never shown: the rank called a collective while handling it."
        return replace(diagnosis, raised=blame.callers.exception, explanation=explanation)
    if asked := _stop_request(blame):
        explanation = f"Only some ranks set {asked.label}, and it is not shared between them."
        fix = "decide on one rank, broadcast the decision, and set it on every rank."
        return replace(diagnosis, explanation=explanation, fix=fix)
    if blame.cause in (Cause.SKIPPED_COLLECTIVE, Cause.UNEVEN_STEPS):
        for frame in swallowing.tries_around(blame.callers)[:1]:
            note = f"a rank also misses this call when the `try` on line {frame.line} swallows an exception"
            return replace(diagnosis, notes=(note,))
    return diagnosis


def places_of(candidates: Iterable[tuple[int, Frame | None]]) -> tuple[Place, ...]:
    """At most three, each line once."""
    places: dict[tuple[str, int], Place] = {}
    for rank, frame in candidates:
        if frame:
            places.setdefault((frame.file, frame.line), Place(rank, frame))
    return tuple(places.values())[:3]


def moment(call: Call | Firing) -> str:
    parts = [f"in epoch {call.epoch}"] if call.epoch != UNKNOWN else []
    parts += [f"after {count_of(call.step, 'optimizer step')}"] if call.step else []
    return "".join(f", {part}" for part in parts)


def name_call(call: Call) -> str:
    """`broadcast (Trainer.log_dir)`, `send to rank 1`."""
    if call.op in MESSAGE_OPS:
        peer = "any rank" if call.operation.peer == UNKNOWN else f"rank {call.operation.peer}"
        return f"{call.op} {'to' if call.op == 'send' else 'from'} {peer}"
    hidden = frameworks.hidden_call(call.site.stack)
    about = ", ".join(filter(None, [hidden and hidden.name, call.site.label and repr(call.site.label)]))
    return f"{call.op} ({about})" if about and call.op not in FORMING_OPS else call.op


def name_exception(raised: Raised) -> str:
    message = raised.message.strip().partition("\n")[0]
    return f"{raised.type}: {message[:200]}" if message else raised.type


def argument(call: Call, what: str) -> str:
    operation = call.operation
    return {
        "root": f"root {operation.peer}",
        "dtype": operation.dtype,
        "size": count_of(call.own_count, "element"),
        "reduce op": operation.reduce_op,
    }.get(what, call.op)


def _stop_request(blame: Blame) -> CallSite | None:
    callers, others = (blame.callers.history.ranks[camp.rank] for camp in (blame.callers, blame.others))
    return others.stop_request if others.rank in blame.culprits and not callers.stop_request else None


def _hidden(blame: Blame) -> frameworks.Hidden | None:
    stack = blame.callers.stack
    depth, by_line = paths.parting(stack, blame.others.stack or blame.callers.previous)
    in_user_code = depth < len(stack) and not stack[depth].library and (by_line or not blame.others.call)
    # Where a hook of the user's is the difference, name what the hook calls.
    start = (
        depth
        if in_user_code
        else next((i for i in range(depth + 1, len(stack)) if not stack[i].library), None)
    )
    entry = (
        None if start is None or blame.cause == Cause.UNEVEN_STEPS else frameworks.entry_point(stack, start)
    )
    return entry or frameworks.hidden_call(stack)


def _summary(blame: Blame, call: Call, answer: Call | None) -> str:
    callers, others = name_ranks(blame.callers.ranks), name_ranks(blame.others.ranks)
    hidden = _hidden(blame)
    carried = (
        f" of {call.site.label!r}" if call.site.label and call.op not in (*FORMING_OPS, "barrier") else ""
    )
    what = f"{call.op}{carried} (in {hidden.name})" if hidden else call.op + carried
    theirs = name_call(answer) if answer else "nothing"
    if blame.cause == Cause.EXTRA_COLLECTIVE:
        return f"{callers} called {what}, which {others} never called"
    if blame.cause == Cause.SKIPPED_COLLECTIVE:
        return f"{others} {'skipped' if answer else 'finished without'} the {what} that {callers} called"
    if blame.cause == Cause.UNEVEN_STEPS:
        return f"{others} left a loop while {callers} went on to another {what}"
    if blame.swallowed:
        culprits = name_ranks(blame.culprits)
        return f"{culprits} caught {name_exception(blame.swallowed)}, and skipped the {what} that {callers} called"
    if blame.cause == Cause.HIDDEN_EXCEPTION and (raised := blame.callers.exception):
        return f"{callers} raised {name_exception(raised)}, then called a {call.op} that {others} did not"
    if blame.cause == Cause.SHARED_GROUP:
        return f"two threads share a group: the {what} of {callers} met a background {theirs} of {others}"
    if blame.cause == Cause.GROUP_MISMATCH:
        return f"{others} did not take part in the new_group({list(call.group.members)}) of {callers}"
    if blame.cause == Cause.ARGUMENT_MISMATCH and answer:
        differs = difference(call, answer) or ""
        return (
            f"{what} got {argument(call, differs)} on {callers} but {argument(answer, differs)} on {others}"
        )
    if blame.cause == Cause.REORDERED_COLLECTIVES and answer:
        if call.site.label and answer.site.label:
            how = "reduced" if "reduce" in call.op or call.op == "barrier" else "paired"
            return f"{call.site.label!r} on {callers} was {how} with {answer.site.label!r} on {others}"
        return f"{callers} and {others} made the same collectives in a different order"
    elsewhere = (
        " on another group" if answer and answer.group != call.group and call.op not in FORMING_OPS else ""
    )
    return f"{callers} called {what} where {others} called {theirs}{elsewhere}"


def _places(blame: Blame, call: Call, answer: Call | None) -> tuple[Place, ...]:
    callers, others = blame.callers, blame.others
    # A skipped line is listed under the rank that should have run it.
    owner = callers.rank if callers.rank in blame.culprits else others.rank
    own_line = innermost_user_frame(call.site.stack)
    candidates = [(owner, own_line if blame.cause == Cause.UNEVEN_STEPS else call.site.user_frame)]
    if asked := _stop_request(blame):
        candidates.insert(0, (others.rank, asked.user_frame))
    if blame.swallowed:
        candidates.insert(0, (others.rank, innermost_user_frame(blame.swallowed.stack)))
    elif blame.cause == Cause.HIDDEN_EXCEPTION and callers.exception:
        candidates.insert(0, (callers.rank, innermost_user_frame(callers.exception.stack)))
    candidates.append((callers.rank, _parting_line(callers, others) or own_line))
    if answer is None:
        candidates.append((others.rank, _exit_line(others)))
    elif answer.site.origin or not frameworks.own_doing(answer.site.stack):
        candidates.append((others.rank, answer.site.user_frame))
    return places_of(candidates)


def _parting_line(callers: Camp, others: Camp) -> Frame | None:
    """The user's outermost line that only the callers ran, when the collective is deep in a helper."""
    depth = paths.parting(callers.stack, others.stack or callers.previous).depth
    return next(iter(user_frames(callers.stack[depth:])), None)


def _exit_line(camp: Camp) -> Frame | None:
    failure = camp.history.ranks[camp.rank].failure
    return innermost_user_frame(failure.stack) if failure else None
