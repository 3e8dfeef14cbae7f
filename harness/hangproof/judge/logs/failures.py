"""The rank that failed first, by an error of its own. The rest only followed it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hangproof.frameworks import pytorch
from hangproof.judge.logs.facts import (
    AFTER_AN_ERROR,
    Facts,
    cite,
    cite_waits,
    finding,
    in_sets,
    lines_in,
    ranks_of,
)
from hangproof.model import logs
from hangproof.model.causes import Cause
from hangproof.model.findings import Finding
from hangproof.model.frames import innermost_user_frame
from hangproof.model.logs import Exit, Failure, Message
from hangproof.model.verdict import Outcome

# A caught exception is tied to a hang only if little was printed between the two.
_SOON, _AT_ONCE = 10, 2


def raised_first(facts: Facts) -> Finding | None:
    """An uncaught exception that is not about a peer."""
    deaths = _own_deaths(facts)[:1]
    failures = [f for f in facts.all(Failure) if f.is_fatal and not _follows(facts, f, deaths)]
    if not failures:
        return None
    # The watchdog reports a GPU's error without a stack. The rank's own traceback may follow.
    first = next((f for f in failures if f.rank == failures[0].rank and f.raised.stack), failures[0])
    files = {failure.quote.file: failure for failure in reversed(failures)}
    culprits = [f for f in failures if _how(f) == _how(first)] + list(files.values())
    return _raised(facts, first, ranks_of(culprits), is_hidden=first.then_waited)


def raised_and_stayed(facts: Facts) -> Finding | None:
    """A rank printed an exception, and then did not come to the call that others wait in."""
    for failure in facts.all(Failure):
        is_absent = (
            failure.rank is not None and failure.rank not in facts.wait_of and failure.lines_after <= _AT_ONCE
        )
        if is_absent and facts.wait_of and not _follows(facts, failure, facts.first_waits):
            return _raised(facts, failure, ranks_of([failure]), is_hidden=True)
    return None


def behind_a_hang(facts: Facts, hang: Finding) -> Finding | None:
    """The exception that the only culprit printed just before the hang."""
    printed = facts.all(Failure) if len(hang.culprits) == 1 else []
    for failure in reversed(printed):
        is_its = failure.rank == hang.culprits[0] and failure.lines_after <= _SOON
        # One of many that say no rank is more likely routine, such as a retry's.
        may_be_its = failure.rank is None and failure.lines_after <= _AT_ONCE and len(printed) == 1
        if (is_its or may_be_its) and not _follows(facts, failure, facts.first_waits):
            return _raised(facts, replace(failure, rank=hang.culprits[0]), hang.culprits, is_hidden=True)
    return None


def died_first(facts: Facts) -> Finding | None:
    """A rank ended in a way that no peer's failure brings about, such as SIGKILL or a segmentation fault."""
    deaths = _own_deaths(facts)
    if not deaths:
        return None
    alike = [death for death in deaths if death.status == deaths[0].status]
    first = max(alike, key=lambda death: (bool(death.stack), death.rank is not None))
    cited = cite(*{death.quote: death for death in (first, *alike)}.values())[:3]
    # A launcher may not say which rank it was. Then it is the only one that the others' errors leave.
    is_the_rest = bool(facts.wait_of) and len(facts.unseen) == 1 and facts.would_have_heard(facts.unseen[0])
    found = logs.Died(
        ranks_of(alike) or (facts.unseen if is_the_rest else ()),
        first,
        True,
        (*cited, *cite_waits(in_sets(facts.log.waits))),
    )
    lines = lines_in(first.rank, first.stack)
    return finding(
        Outcome.CRASH, _cause_of(first), found, found.ranks, lines, is_observed=True, is_certain=True
    )


def exited_in_silence(facts: Facts) -> Finding | None:
    """Every other rank lost a peer, and this one exited as after an error, but printed none."""
    own = facts.exit_of.get(facts.unseen[0]) if len(facts.unseen) == 1 else None
    if own is None or own.status not in AFTER_AN_ERROR or own.rank not in facts.log.covered:
        return None
    endings = {wait.ending for wait in facts.log.waits}
    if endings != {"lost peer"} or not facts.is_whole or not facts.log.has_output_of_ranks:
        return None
    found = logs.Died(facts.unseen, own, True, (*cite(own), *cite_waits(in_sets(facts.log.waits))))
    return finding(Outcome.CRASH, _cause_of(own), found, facts.unseen, is_certain=True)


def died_unexplained(facts: Facts) -> Finding | None:
    """The launcher reports an exit, and no rank says why. It is the first only if the log would show another."""
    exits = [each for each in facts.all(Exit) if not each.was_stopped]
    if not exits or facts.log.waits:
        return None
    ranks = ranks_of(exits)
    is_first = len(ranks) == 1 and facts.is_whole and facts.log.has_output_of_ranks and exits[0].status > 0
    found = logs.Died(ranks, exits[-1], is_first, cite(exits[-1]))
    cause = _cause_of(exits[-1])
    return finding(
        Outcome.CRASH if is_first else Outcome.INCONCLUSIVE, cause, found, ranks if is_first else ()
    )


def _cause_of(death: Exit) -> Cause:
    return Cause.KILLED if death.status < 0 else Cause.EXIT_STATUS


def _own_deaths(facts: Facts) -> list[Exit]:
    raised = {failure.rank for failure in facts.all(Failure) if failure.is_fatal}
    timeouts = [wait for wait in facts.first_waits if wait.ending == "timeout"]
    others = [each for each in facts.all(Exit) if each.status in AFTER_AN_ERROR][:1]
    return [
        each
        for each in facts.all(Exit)
        if not each.was_stopped
        and each.status not in AFTER_AN_ERROR
        and (each.rank is None or (each.rank not in facts.wait_of and each.rank not in raised))
        # torchrun, which gives a pid, says whom it stops. Slurm's cleaning up looks like any other kill.
        and not ((not each.pid or not facts.is_whole) and any(t.quote.precedes(each.quote) for t in timeouts))
        and not (not each.pid and any(earlier.quote.precedes(each.quote) for earlier in others))
    ]


def _follows(facts: Facts, failure: Failure, causes: Sequence[Message]) -> bool:
    """Whether the exception came once the job was lost: after one of those, the rank's own wait, or a signal."""
    own: list[Message | None] = []
    if failure.rank is not None:
        own.append(facts.wait_of.get(failure.rank))
        is_stopped = failure.rank in facts.exit_of and facts.exit_of[failure.rank].was_stopped
        own += facts.first_exit if is_stopped else []
    else:
        own += [wait for wait in facts.log.waits[:1] if wait.ending == "timeout" and not wait.stack]
    return any(each and each.quote.precedes(failure.quote) for each in (*causes, *own, *facts.stops))


def _how(failure: Failure) -> object:
    return failure.raised.type, innermost_user_frame(failure.raised.stack)


def _raised(facts: Facts, failure: Failure, culprits: logs.Ranks, is_hidden: bool) -> Finding:
    raised = failure.raised
    waiting = in_sets(wait for wait in facts.log.waits if wait.rank not in culprits)
    cited = (logs.Cited(culprits, failure.quote), *cite_waits(waiting))
    cause = Cause.HIDDEN_EXCEPTION if is_hidden else Cause.EXCEPTION
    found = finding(
        Outcome.HANG if is_hidden else Outcome.CRASH,
        Cause.SHARED_DEVICE if pytorch.is_shared_device(raised) else cause,
        logs.FailedFirst(culprits, raised, is_hidden, waiting, cited),
        culprits,
        lines_in(failure.rank, raised.stack),
        is_observed=failure.is_fatal,
        is_certain=failure.is_fatal,
    )
    return replace(found, raised=raised if raised.stack else None)
