"""The order in which the rules for a log are tried, and the verdict where none names a rank."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from hangproof.judge.logs import absent, calls, failures
from hangproof.judge.logs.facts import NO_RANK, Facts, cite, cite_waits, finding, in_sets, lines_of, ranks_of
from hangproof.judge.stacks_only import diagnose_stacks
from hangproof.model import logs
from hangproof.model.causes import Cause
from hangproof.model.findings import Finding, Place
from hangproof.model.history import History, RankLog, ThreadStack
from hangproof.model.logs import Counters, Exit, Failure, Gap, JobLog, Stacks, StuckWatchdog
from hangproof.model.notes import AboutLog
from hangproof.model.verdict import Outcome

_HANGS: tuple[Callable[[Facts], Finding | None], ...] = (
    calls.at_one_number,
    calls.by_size_error,
    absent.by_name,
    absent.by_counters,
    failures.raised_and_stayed,
    failures.exited_in_silence,
    absent.by_silence,
    absent.by_silence_in_a_group,
    calls.among_all_ranks,
    absent.by_watchdog,
)


def diagnose_log(log: JobLog, history: History) -> Finding:
    """`history` has the log's stacks, and the source."""
    facts = Facts(log)
    found = failures.raised_first(facts) or failures.died_first(facts) or _hang(facts)
    if found is None or not (found.culprits or found.certain):
        found = _from_stacks(facts, history, found) or found
    found = found or _no_culprit(facts) or _stopped(facts) or failures.died_unexplained(facts)
    found = found or finding(
        Outcome.INCONCLUSIVE, Cause.MISSING_RECORD, logs.NoFailure(log.lines, cite(*facts.all(logs.End)[:1]))
    )
    return found.with_notes(*map(AboutLog, _notes(facts, found)))


def _hang(facts: Facts) -> Finding | None:
    """The first finding that names a rank, or else the first."""
    findings = []
    for found in filter(None, (rule(facts) for rule in _HANGS)):
        if found.culprits:
            return found if found.raised else failures.behind_a_hang(facts, found) or found
        findings.append(found)
        if found.certain:
            break  # calls that cannot match are the cause, whichever ranks are silent
    return next(iter(findings), None)


def _from_stacks(facts: Facts, history: History, otherwise: Finding | None) -> Finding | None:
    """Pasted stacks decide if the log has nothing else, or if they name a rank where it cannot."""
    stacks = facts.all(Stacks)
    has_more = bool(otherwise or facts.log.waits or facts.all(StuckWatchdog))
    has_failed = any(not each.was_stopped for each in facts.all(Exit))
    if not stacks or (has_failed and not has_more):
        return None
    if 2 * sum(each.rank is None for each in stacks) >= len(stacks):
        return None if has_more else _from_unnamed_stacks(stacks, history)
    found = diagnose_stacks(history)
    latest = {each.rank: each for each in stacks if each.rank is not None}
    cited = cite(*sorted(latest.values(), key=lambda each: each.rank not in found.culprits))
    return found.with_notes(AboutLog(logs.StacksAt(cited))) if found.culprits or not has_more else None


def _from_unnamed_stacks(stacks: list[Stacks], history: History) -> Finding:
    """The line can be told, but not the rank."""
    processes = list({each.pid or -number: each for number, each in enumerate(stacks, 1)}.values())
    ranks = {n: RankLog(n, stacks=threads_of(each)) for n, each in enumerate(processes)}
    found = diagnose_stacks(History(ranks, history.sources))
    odd = [processes[number] for number in found.culprits]
    shown = {each.threads[0]: each for each in reversed((*odd, *processes))}
    cited = cite(*sorted(shown.values(), key=lambda each: each not in odd))
    unnamed = finding(
        found.outcome,
        found.cause or Cause.MISSING_RECORD,
        logs.OddStack(len(processes), ranks_of(odd), len(odd), cited),
    )
    owners = {n: each.rank for n, each in enumerate(processes) if each.rank is not None}
    places = tuple(Place(owners.get(number, NO_RANK), frame) for number, frame in found.places)
    return replace(unnamed, culprits=ranks_of(odd), places=places)


def threads_of(stacks: Stacks) -> list[ThreadStack]:
    return [ThreadStack(stack, "thread" if number else "main") for number, stack in enumerate(stacks.threads)]


def _no_culprit(facts: Facts) -> Finding | None:
    """It is a hang if the log accounts for every rank. Otherwise the answer may be in what it lacks."""
    waiting, stuck = in_sets(facts.log.waits), facts.all(StuckWatchdog)
    if not waiting and not stuck:
        return None
    heard = set(ranks_of([*stuck, *facts.all(Counters)]))
    unseen = tuple(sorted(set(facts.unseen).difference(ranks_of(stuck))))
    is_whole = all(rank in heard or facts.would_have_heard(rank) for rank in unseen)
    is_whole &= facts.has_every_rank
    has_timed_out = bool(stuck) or any(each.wait.ending in ("timeout", "none") for each in waiting)
    outcome, cause = Outcome.HANG, Cause.STALLED_RANK if unseen else Cause.STALLED_COLLECTIVE
    if waiting and waiting[0].wait.op in logs.STARTING:
        cause = Cause.RENDEZVOUS
    elif not is_whole or not has_timed_out:
        outcome, cause = Outcome.INCONCLUSIVE, Cause.MISSING_RECORD
    elif any(each.wait.is_p2p and each.wait.op != "COALESCED" for each in waiting):
        cause = Cause.UNMATCHED_MESSAGE
    found = logs.NoCulprit(waiting, unseen, ranks_of(stuck), (*cite(*stuck[:1]), *cite_waits(waiting)))
    return finding(outcome if has_timed_out else Outcome.INCONCLUSIVE, cause, found, (), lines_of(waiting))


def _stopped(facts: Facts) -> Finding | None:
    if not facts.stops or any(
        not each.was_stopped for each in facts.first_exit if each.quote.precedes(facts.stops[0].quote)
    ):
        return None
    stop = max(facts.all(logs.Stop), key=lambda each: each.is_time_limit)
    cause = Cause.TIME_LIMIT if stop.is_time_limit else Cause.SIGNAL
    return finding(Outcome.INCONCLUSIVE, cause, logs.Stopped(stop.is_time_limit, cite(stop)))


def _notes(facts: Facts, found: Finding) -> Iterator[logs.Note]:
    roots = [each.rank for each in facts.all(Exit) if each.is_root_cause and each.rank not in found.culprits]
    if len(roots) == 1 and roots[0] is not None and (found.culprits or roots[0] in facts.wait_of):
        yield logs.InnocentRootCause(roots[0])
    if not found.culprits and (facts.log.waits or facts.first_exit):
        yield from {gap.kind: gap for gap in reversed(facts.all(Gap))}.values()
    else:
        yield from [gap for gap in facts.all(Gap) if gap.kind == "skimmed"][:1]
    if facts.log.waits and not facts.log.is_size_known:
        yield logs.UnknownSize(facts.log.world_size)
    if not found.raised:
        yield from map(logs.PrintedException, [each for each in facts.all(Failure) if not each.is_fatal][-1:])
