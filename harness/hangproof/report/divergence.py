"""The words for ranks that disagree about collectives. The advice names only what the job was seen to have."""

from __future__ import annotations

from hangproof import frameworks
from hangproof.model.causes import Cause, Diverged
from hangproof.model.decisions import Decision
from hangproof.model.history import Call, Difference
from hangproof.model.operations import FORMING_OPS, SPLIT
from hangproof.model.wording import count_of, name_ranks, with_article
from hangproof.report.phrases import Words, moment, name_call, name_exception

_JOINABLE = ("DDP's backward", "DDP's forward")


def describe(found: Diverged) -> Words:
    summary, fix, explanation = _by_cause(found)
    if found.raised:
        return Words(summary + moment(found.call), fix, explanation)
    if found.resumed_apart:
        ours, theirs = found.started_at
        explanation = (
            f"Training began at step {ours} on {name_ranks(found.callers)}, "
            f"but at step {theirs} on {name_ranks(found.others)}."
        )
        fix = "resume every rank from the same checkpoint, in a folder that all of them can read."
    elif found.flag:
        explanation = (
            f"Only {name_ranks(found.culprits)} set {found.flag.site.label}, and the ranks do not share it."
        )
        fix = "decide on one rank, broadcast the decision, and set it on every rank."
    elif found.inside:
        explanation, fix = found.inside.explanation, _frameworks_fix(found) or fix
    return Words(summary + moment(found.call), fix, explanation)


def name_argument(call: Call, which: Difference | None) -> str:
    match which:
        case "root":
            return f"root {call.operation.peer}"
        case "dtype":
            return call.operation.dtype
        case "size":
            return count_of(call.own_count, "element")
        case "reduce op":
            return call.operation.reduce_op
        case "operation" | None:
            return call.op


def _by_cause(found: Diverged) -> Words:
    call, other_call, decision = found.call, found.other_call, _firm(found.decision)
    callers, others = name_ranks(found.callers), name_ranks(found.others)
    what = call.op
    if call.site.label and call.op not in (*FORMING_OPS, "barrier"):
        what += f" of {call.site.label!r}"
    if found.inside:
        what += f" (in {found.inside.name})"
    theirs = name_call(other_call) if other_call else "nothing"
    on_another_group = other_call and other_call.group != call.group and call.op not in FORMING_OPS
    summary = f"{callers} called {what} where {others} called {theirs}"
    summary += " on another group" if on_another_group else ""

    match found.cause:
        case Cause.EXTRA_COLLECTIVE | Cause.SKIPPED_COLLECTIVE:
            if module := frameworks.module_of(call.site):
                summary = f"{others} skipped `{module}`, which {callers} ran"
            elif found.cause == Cause.EXTRA_COLLECTIVE:
                summary = f"{callers} called {what}, which {others} never called"
            else:
                verb = "skipped" if other_call else "finished without"
                summary = f"{others} {verb} the {what} that {callers} called"
            return Words(summary, _fix_for_a_missed_call(decision))
        case Cause.UNEVEN_STEPS:
            return Words(
                f"{others} left a loop while {callers} went on to another {what}", _fix_for_a_loop(found)
            )
        case Cause.DIFFERENT_COLLECTIVES:
            return Words(summary, _fix_for_two_calls(decision))
        case Cause.REORDERED_COLLECTIVES:
            fix = "make the calls in one order on every rank."
            if other_call and call.site.label and other_call.site.label:
                how = "reduced" if "reduce" in call.op or call.op == "barrier" else "paired"
                summary = (
                    f"{call.site.label!r} on {callers} was {how} with {other_call.site.label!r} on {others}"
                )
                fix += " If you loop over names, sort them."
            elif other_call:
                summary = f"{callers} and {others} made the same collectives in a different order"
            return Words(summary, fix)
        case Cause.ARGUMENT_MISMATCH:
            if other_call:
                ours, other = (
                    name_argument(call, found.difference),
                    name_argument(other_call, found.difference),
                )
                summary = f"{what} got {ours} on {callers} but {other} on {others}"
            return Words(summary, _fix_for_arguments(found))
        case Cause.HIDDEN_EXCEPTION:
            assert found.raised
            raised = name_exception(found.raised)
            if found.is_a_retry:
                return Words(
                    f"{name_ranks(found.caught_by)} caught {raised}, and repeated the {what} in trying again",
                    "retry only what can fail, and make the collective once, outside that loop.",
                    f"The retry made the collective once more than {others} did.",
                )
            if found.caught_by:
                return Words(
                    f"{name_ranks(found.caught_by)} caught {raised}, and skipped the {what} that {callers} called",
                    "let the exception end the job, or have the ranks agree on skipping (all_reduce a flag).",
                    "The exception was caught, and the rank went on without the collective.",
                )
            return Words(
                f"{callers} raised {raised}, then called {with_article(call.op)} that {others} did not",
                "fix the exception, and make no collective while one is in flight on some ranks only.",
                "The exception was never shown: the rank called a collective while handling it.",
            )
        case Cause.SHARED_GROUP:
            return Words(
                f"two threads share a group: the {what} of {callers} met a background {theirs} of {others}",
                "give the background thread a process group of its own (dist.new_group).",
            )
        case Cause.GROUP_MISMATCH if call.op == SPLIT:
            return Words(
                f"{others} did not take part in the {call.site.label or SPLIT} of {callers}",
                "split a group on all of its ranks, members of the new group or not, in the same order.",
            )
        case Cause.GROUP_MISMATCH:
            return Words(
                f"{others} did not take part in the new_group({list(call.group.members)}) of {callers}",
                "call new_group for every group on every rank, members or not, in the same order.",
            )


def _frameworks_fix(found: Diverged) -> str:
    inside, decision = found.inside, _firm(found.decision)
    assert inside
    is_skip = found.cause == Cause.SKIPPED_COLLECTIVE or (
        found.cause == Cause.EXTRA_COLLECTIVE and frameworks.module_of(found.call.site)
    )
    if is_skip and inside.fix_if_skipped:
        if decision or not inside.fix_if_unexplained:
            return inside.fix_if_skipped
        # Both were seen to reach the call's line, so it is what ran before that differs.
        if found.decision and not found.call.site.origin:
            return inside.fix_if_unexplained
        return f"{inside.fix_if_skipped} Or {inside.fix_if_unexplained}"
    if found.cause in (Cause.EXTRA_COLLECTIVE, Cause.SKIPPED_COLLECTIVE, Cause.REORDERED_COLLECTIVES):
        return inside.fix
    return ""


def _fix_for_a_missed_call(decision: Decision | None) -> str:
    if decision is None:
        return "make the call on every rank, or on none."
    line = decision.frame.line
    if decision.kind == "decorator":
        return (
            f"make the call on every rank: move it out of the function that line {line} limits to some ranks."
        )
    if decision.kind == "loop":
        return (
            f"loop over the same items on every rank, on line {line}. A rank that lacks one can pass a zero."
        )
    if not decision.is_about_rank:
        return f"{_agree(decision)} Or make the call on every rank, whatever that condition says."
    if decision.exit:
        return f"make the call on every rank, before the `{decision.exit}` on line {decision.exit_line}, or on none."
    return f"make the call on every rank, outside the condition on line {line}, or on none."


def _fix_for_a_loop(found: Diverged) -> str:
    decision = _firm(found.decision)
    is_a_flag = decision and any(
        type(value) is bool for found in decision.values.values() for value in found.values()
    )
    if decision and ((decision.kind == "branch" and decision.values) or decision.is_about_rank or is_a_flag):
        return _agree(decision)
    if decision and decision.kind == "branch":
        return f"leave the loop on all ranks together: all_reduce a flag before the `{decision.exit}` that ends it."
    if decision and decision.may_start_late:
        return f"start and end the loop on line {decision.frame.line} at the same step on every rank."
    fix = "give every rank the same number of steps"
    fix += f" in the loop on line {decision.frame.line}." if decision else "."
    is_joinable = decision and found.inside and found.inside.name in _JOINABLE and not found.call.site.origin
    return f"{fix} If their data is uneven, run that loop under `model.join()`." if is_joinable else fix


def _fix_for_two_calls(decision: Decision | None) -> str:
    where = f"on both ways of the condition on line {decision.frame.line}" if decision else "on every rank"
    return f"make the same collectives, in the same order, {where}."


def _fix_for_arguments(found: Diverged) -> str:
    call, other_call, decision = found.call, found.other_call, found.decision
    if other_call and other_call.site.identity != call.site.identity:
        if decision and not decision.is_a_lead:
            return f"pass matching arguments on both ways of the condition on line {decision.frame.line}."
        return (
            "these are two different calls that met. Make the same calls, in the same order, on every rank."
        )
    if found.difference != "size":
        return f"pass the same {found.difference or 'arguments'} on every rank."
    if "gather" in call.op:
        return "gather the sizes first, and pad each tensor to the largest; or use all_gather_object."
    return "pass a tensor of one size on every rank. Where a rank lacks an entry, put in a zero."


def _agree(decision: Decision) -> str:
    numbers = [name for name, values in decision.values.items() if all(map(_is_a_number, values.values()))]
    example = f"by reducing `{numbers[0]}` first" if numbers else "by reducing its result first (all_reduce)"
    example = "by broadcasting its result from one rank" if decision.is_about_rank else example
    return f"decide line {decision.frame.line} on a value that every rank shares, for example {example}."


def _is_a_number(value: object) -> bool:
    return isinstance(value, int | float)


def _firm(decision: Decision | None) -> Decision | None:
    return None if decision is None or decision.is_a_lead else decision
