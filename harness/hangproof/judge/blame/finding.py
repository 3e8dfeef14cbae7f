"""Turn a blame into a finding: its evidence, and the user's lines."""

from __future__ import annotations

from hangproof import frameworks
from hangproof.judge.blame import control_flow, swallowed
from hangproof.judge.blame.rank_set import Blame
from hangproof.judge.places import Candidate, places_of
from hangproof.judge.proofs.matching import difference
from hangproof.model.causes import Cause, Diverged, FrameworkCall
from hangproof.model.findings import Finding, Place
from hangproof.model.frames import innermost_user_frame, user_frames
from hangproof.model.history import Call, CallSite, Position
from hangproof.model.notes import InsideTry
from hangproof.model.verdict import Outcome


def finding_of(blame: Blame, position: Position | None, outcome: Outcome, certain: bool) -> Finding:
    call, other_call = blame.callers.call, blame.others.call
    assert call is not None
    raised = blame.swallowed or (blame.callers.exception if blame.cause == Cause.HIDDEN_EXCEPTION else None)
    stop_request = _stop_request(blame)
    evidence = Diverged(
        cause=blame.cause,
        callers=blame.callers.ranks,
        call=call,
        others=blame.others.ranks,
        other_call=other_call,
        difference=difference(call, other_call) if other_call else None,
        inside=_framework_call(blame),
        raised=raised,
        caught_by=blame.culprits if blame.swallowed else (),
        stop_flag=stop_request.label if stop_request else None,
    )
    found = Finding(outcome, evidence, certain, blame.culprits, _places(blame, call), position, raised)
    was_missed = blame.cause in (Cause.SKIPPED_COLLECTIVE, Cause.UNEVEN_STEPS)
    if was_missed and not stop_request and (tries := swallowed.tries_around(blame.callers)):
        return found.with_notes(InsideTry(tries[0].line))
    return found


def _stop_request(blame: Blame) -> CallSite | None:
    """The line at which only the culprits asked their framework to stop training."""
    callers, others = (blame.callers.history.ranks[these.rank] for these in (blame.callers, blame.others))
    return others.stop_request if others.rank in blame.culprits and not callers.stop_request else None


def _framework_call(blame: Blame) -> FrameworkCall | None:
    """The framework's call that the callers made and the others did not, if the collective is inside one."""
    stack = blame.callers.stack
    depth, by_line = control_flow.parting(stack, blame.others.stack or blame.callers.previous)
    start: int | None = depth
    if not (depth < len(stack) and not stack[depth].library and (by_line or not blame.others.call)):
        # A hook of the user's is the difference, so name what the hook calls.
        start = next((i for i in range(depth + 1, len(stack)) if not stack[i].library), None)
    if start is not None and blame.cause != Cause.UNEVEN_STEPS:
        return frameworks.entry_point(stack, start) or frameworks.hidden_call(stack)
    return frameworks.hidden_call(stack)


def _places(blame: Blame, call: Call) -> tuple[Place, ...]:
    callers, others = blame.callers, blame.others
    lines: list[Candidate] = []
    if blame.swallowed:
        lines.append((others.rank, innermost_user_frame(blame.swallowed.stack)))
    elif blame.cause == Cause.HIDDEN_EXCEPTION and callers.exception:
        lines.append((callers.rank, innermost_user_frame(callers.exception.stack)))
    if stop_request := _stop_request(blame):
        lines.append((others.rank, stop_request.user_frame))

    # A skipped line is listed under the rank that should have run it.
    owner = callers.rank if callers.rank in blame.culprits else others.rank
    own_line = innermost_user_frame(call.site.stack)
    lines.append((owner, own_line if blame.cause == Cause.UNEVEN_STEPS else call.site.user_frame))
    # The outermost line that only the callers ran, for a collective that is deep in a helper.
    depth = control_flow.parting(callers.stack, others.stack or callers.previous).depth
    lines.append((callers.rank, next(iter(user_frames(callers.stack[depth:])), own_line)))

    if others.call is None:
        failure = others.history.ranks[others.rank].failure
        lines.append((others.rank, innermost_user_frame(failure.stack) if failure else None))
    elif others.call.site.origin or not frameworks.own_doing(others.stack):
        lines.append((others.rank, others.call.site.user_frame))
    return places_of(lines)
