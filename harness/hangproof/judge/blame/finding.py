"""Turn a blame into a finding: its evidence, and the user's lines."""

from __future__ import annotations

from hangproof import frameworks
from hangproof.judge.blame import control_flow, decision, flags, helpers, swallowed
from hangproof.judge.blame.rank_set import Blame
from hangproof.judge.places import Candidate, places_of
from hangproof.judge.proofs.matching import difference
from hangproof.model.causes import Cause, Diverged, FrameworkCall
from hangproof.model.decisions import Decision
from hangproof.model.findings import Finding, Place
from hangproof.model.frames import Stack, innermost_user_frame, user_frames
from hangproof.model.history import Call, Position
from hangproof.model.notes import BeganEarlier, InsideAPackage, InsideTry
from hangproof.model.ownership import STARTERS
from hangproof.model.verdict import Outcome


def finding_of(blame: Blame, position: Position | None, outcome: Outcome, certain: bool) -> Finding:
    call, other_call = blame.callers.call, blame.others.call
    assert call is not None
    raised = blame.swallowed or (blame.callers.exception if blame.cause == Cause.HIDDEN_EXCEPTION else None)
    set_by_one, decided = flags.behind(blame), decision.of(blame)
    logs = [blame.callers.history.ranks[these.rank] for these in (blame.callers, blame.others)]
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
        flag=set_by_one.flag if set_by_one else None,
        decision=decided,
        culprits=blame.culprits,
        started_at=(logs[0].started_at_step, logs[1].started_at_step),
        is_a_retry=blame.is_a_retry,
    )
    places = _places(blame, call, decided)
    found = Finding(outcome, evidence, certain, blame.culprits, places, position, raised, decided)
    if package := _parted_in_an_unknown_package(blame, decided):
        found = found.with_notes(InsideAPackage(package))
    if wrapped := tuple(log.rank for log in logs if log.wrapped):
        found = found.with_notes(BeganEarlier(wrapped))
    was_missed = blame.cause in (Cause.SKIPPED_COLLECTIVE, Cause.UNEVEN_STEPS)
    if was_missed and not found.is_blame_observed and (tries := swallowed.tries_around(blame.callers)):
        return found.with_notes(InsideTry(tries[0].line))
    return found


def _framework_call(blame: Blame) -> FrameworkCall | None:
    """The framework's call that the callers made and the others did not, if the collective is inside one."""
    stack = blame.callers.stack
    depth, by_line = control_flow.parting(stack, blame.others.stack or blame.callers.previous)
    start: int | None = depth
    if not (depth < len(stack) and not stack[depth].library and (by_line or not blame.others.call)):
        # A hook of the user's is the difference, so name what the hook calls.
        start = next((i for i in range(depth + 1, len(stack)) if not stack[i].library), None)
    # A Trainer's method is not the difference if the call comes from a hook that it runs.
    if start is not None and blame.cause != Cause.UNEVEN_STEPS and not _ends_in_a_hook(stack[start:]):
        return frameworks.entry_point(stack, start) or frameworks.hidden_call(stack)
    return frameworks.hidden_call(stack)


def _parted_in_an_unknown_package(blame: Blame, decided: Decision | None) -> str:
    """Its name. It may be the user's own, installed from a wheel."""
    stack, other = blame.callers.stack, blame.others.stack
    depth, by_line = control_flow.parting(stack, other)
    if decided or not by_line or frameworks.hidden_call(stack) or frameworks.own_doing(stack):
        return ""
    return "" if stack[depth].library in STARTERS else stack[depth].library


def _is_plain_to_see(call: Call, decided: Decision) -> bool:
    """Whether it is a collective in the loop that was left, and not a `backward()` or deep in a training step."""
    own = innermost_user_frame(call.site.stack)
    is_beside = own is not None and own._replace(line=decided.frame.line) == decided.frame
    return is_beside and not frameworks.hidden_call(call.site.stack)


def _ends_in_a_hook(stack: Stack) -> bool:
    entry = next((depth for depth, frame in enumerate(stack) if frame.library), len(stack))
    return bool(user_frames(stack[entry:]))


def _places(blame: Blame, call: Call, decided: Decision | None) -> tuple[Place, ...]:
    callers, others, history, fork = blame.callers, blame.others, blame.callers.history, blame.fork
    lines: list[Candidate] = []
    if blame.swallowed:
        catchers = callers if blame.is_a_retry else others
        lines.append((catchers.rank, innermost_user_frame(blame.swallowed.stack)))
    elif blame.cause == Cause.HIDDEN_EXCEPTION and callers.exception:
        lines.append((callers.rank, innermost_user_frame(callers.exception.stack)))
    if set_by_one := flags.behind(blame):
        lines.append((set_by_one.setters.rank, set_by_one.flag.site.user_frame))
    elif (
        blame.cause == Cause.UNEVEN_STEPS and decided and decided.exit and not _is_plain_to_see(call, decided)
    ):
        lines.append((others.rank, decided.frame))

    # A skipped line is listed under the rank that should have run it.
    owner = callers.rank if callers.rank in blame.culprits else others.rank
    own_line = innermost_user_frame(call.site.stack)
    depth = control_flow.parting(callers.stack, others.stack or callers.previous).depth
    is_same_line = others.call is not None and others.call.site.identity == call.site.identity
    outermost = fork.depth if fork and fork.stack == callers.stack else 0 if is_same_line else depth
    by_hook = blame.cause == Cause.UNEVEN_STEPS and call.site.origin
    lines.append((owner, own_line if by_hook else helpers.line_of(callers, outermost)))
    # The outermost line that only the callers ran, for a collective that is deep in the user's code.
    lines.append((callers.rank, next(iter(user_frames(callers.stack[depth:])), None)))

    if others.call is None:
        failure = history.ranks[others.rank].failure
        lines.append((others.rank, innermost_user_frame(failure.stack) if failure else None))
    elif others.call.site.origin or not frameworks.own_doing(others.stack):
        lines.append((others.rank, helpers.line_of(others, outermost)))
    return places_of([*lines, (callers.rank, own_line)])
