"""The words for what was found in a log."""

from __future__ import annotations

from hangproof import frameworks
from hangproof.model import logs
from hangproof.model.logs import Quote
from hangproof.model.wording import count_of, name_ranks, name_signal
from hangproof.report.document import Line, indented
from hangproof.report.log_waits import meanwhile, name_call, name_sets, who
from hangproof.report.phrases import START_EVERY_RANK, Words, name_exception, shortened

_NEXT_TIME = (
    "while it hangs, run `hangproof attach` on each node; or start it under `hangproof watch`; or set "
    "TORCH_FR_BUFFER_SIZE=2000 and TORCH_NCCL_DUMP_ON_TIMEOUT=1, and give the dumps to `hangproof explain`."
)
_WHOLE_LOG = "give `hangproof explain` the whole output of every node. Next time: " + _NEXT_TIME
_BASES = {
    "counters": "A rank whose last enqueued call is below the one that the others wait in has never made it.",
    "named": "",
    "silence": "That is inferred: every other rank of the group reports a wait, and this one reports none.",
    "watchdog": "Its watchdog got stuck, as one does behind a CUDA call that never returns, or behind the GIL.",
    "gone": "That is inferred: every other rank reports a closed connection, and this one reports nothing.",
}
_GAPS = {
    "start": "{place} may be cut: it begins with the failure",
    "middle": "lines are missing near {place}:{line}",
    "end": "{place} ends before the job does, so more ranks may have been about to time out",
    "folded": "like lines were folded into one at {place}:{line}, which hides their ranks and numbers "
    "(under Ray, set RAY_DEDUP_LOGS=0)",
    "skimmed": "{place} has too many errors to read them all, and some after line {line} were passed over",
}


def describe(found: logs.Found) -> Words:
    match found:
        case logs.NeverArrived():
            return _never_arrived(found)
        case logs.DifferentCalls():
            return _different_calls(found)
        case logs.FailedFirst(ranks, raised, is_hidden, waiting):
            summary = f"{who(ranks)} raised {name_exception(raised)}"
            if is_hidden:
                fix = "fix the exception, or let it end the rank, or have all the ranks agree on skipping the step."
                return Words(f"{summary}, which did not end it{meanwhile(waiting)}", fix)
            fix = "" if ranks else "to see whose a traceback is, give torchrun `--tee 3`, or srun `--label`."
            why = "The other ranks' errors only say that a peer went away or did not come." if waiting else ""
            return Words(summary, frameworks.fix_for(raised.stack) or fix, why)
        case logs.Died():
            return _died(found)
        case logs.NoCulprit():
            return _no_culprit(found)
        case logs.OddStack(processes, culprits, odd):
            if culprits:
                return Words(f"of {processes} stacks, that of {name_ranks(culprits)} stood out from the rest")
            fix = "put a line such as `rank 3` above each stack, or the rank in each file's name."
            if not odd:
                return Words(f"of {count_of(processes, 'stack')} without a rank, none stands out", fix)
            return Words(
                f"{odd} of {processes} stacks stood out from the rest, but they do not say their ranks", fix
            )
        case logs.Stopped(is_time_limit):
            how = "reached its time limit" if is_time_limit else "was stopped from outside"
            return Words(
                f"the job {how}, and the log does not show whether it had hung",
                "collect more next time: " + _NEXT_TIME,
            )
        case logs.NoFailure(lines, cited):
            if cited:
                return Words("the job failed, but the log has no error of any rank", _WHOLE_LOG)
            return Words(
                f"no failure shows in the log, of {lines:,} line{'s' * (lines != 1)}",
                "if the job hangs now, run `hangproof attach` on each node. Errors go to stderr, so give that too.",
            )


def _never_arrived(found: logs.NeverArrived) -> Words:
    late, waiting = name_ranks(found.late), found.waiting
    summary = (
        f"{late} got stuck outside any collective" if found.basis == "watchdog" else f"{late} never arrived"
    )
    if waiting and found.basis != "watchdog":
        how = "went away before" if found.basis == "gone" else "never reached"
        summary = f"{late} {how} the {name_call(waiting[0].wait)} that {who(waiting[0].ranks)} waited in"
        waiting = waiting[1:]
    fix = f"see what rank {found.late[0]} did last: it skipped that call, ended, or is stuck before it. "
    why = _BASES[found.basis]
    if not found.has_line:
        fix += f"To get its line next time: {_NEXT_TIME}"
        why += " The line shown is where the others waited." * any(each.wait.stack for each in found.waiting)
    return Words(summary + meanwhile(waiting), fix.strip(), why.strip())


def _different_calls(found: logs.DifferentCalls) -> Words:
    first = found.waiting[0]
    if found.idle:
        summary = (
            f"{who(first.ranks)} waited in {name_call(first.wait)}, which {name_ranks(found.idle)} never made"
        )
        fix = f"look for a call that only {who(first.ranks)} can reach, or a loop that runs longer there. "
        why = (
            "That is an extra call, as a rule. But the others may all be stuck before it, so none is blamed."
        )
        return Words(summary, f"{fix}To get the line next time: {_NEXT_TIME}", why)
    if first.wait.ending == "mismatch" and not first.wait.op.isupper():
        return Words(
            f"the ranks made calls that do not match: {who(first.ranks)} received data that did not fit its call",
            "run again with TORCH_DISTRIBUTED_DEBUG=DETAIL, or under `hangproof watch`, which compare the calls.",
            "The rank that noticed need not be the one that is wrong.",
        )
    summary = name_sets(found.waiting) + (
        "" if found.waiting[1:] else ", which did not match its peers' calls"
    )
    if first.wait.is_p2p:
        return Words(summary, "give each send a recv, and have one side receive first.")
    fix = "have every rank make the same calls, in the same order, with tensors of one size."
    fix += "" if first.wait.stack else f" To get the line next time: {_NEXT_TIME}"
    why = "The fewer ranks are taken to be the ones that left the common path."
    if not found.culprits:
        why = "The log has too few of the ranks to say which call is the odd one."
    elif all(set(each.ranks) <= set(found.culprits) for each in found.waiting):
        why = "No call has more ranks than the others, so the log cannot say which is wrong."
    return Words(summary, fix, why)


def _died(found: logs.Died) -> Words:
    status, local_rank = found.exit.status, found.exit.local_rank
    name = who(found.ranks) if found.ranks or local_rank is None else f"local rank {local_rank} of some node"
    summary = (
        f"{name} died of {name_signal(-status)}" if status < 0 else f"{name} exited with status {status}"
    )
    if not found.is_first:
        return Words(
            f"{summary}, and the log does not say why, nor whether it was the first to fail", _WHOLE_LOG
        )
    if status in (-9, 137):
        return Words(summary, "if nobody sent it, look for the out-of-memory killer in `dmesg` on that node.")
    is_unplaced = status < 0 and not found.exit.stack
    return Words(summary, "for its line, run again with PYTHONFAULTHANDLER=1." if is_unplaced else "")


def _no_culprit(found: logs.NoCulprit) -> Words:
    parts = (
        [f"the watchdog of {name_ranks(found.stuck_watchdogs)} got stuck"] if found.stuck_watchdogs else []
    )
    summary = ", and ".join(
        [*parts, name_sets(found.waiting)] if found.waiting else parts or ["a watchdog got stuck"]
    )
    if found.waiting and found.waiting[0].wait.op in logs.STARTING:
        fix = START_EVERY_RANK
        return Words(f"{summary}, and the log does not say which rank was missing", fix)
    if found.unseen:
        has_unnamed = any(not each.ranks for each in found.waiting)
        rest = "the log does not say whose each error is" if has_unnamed else ""
        return Words(
            f"{summary}; {rest or f'the log does not show what {name_ranks(found.unseen)} did'}",
            _WHOLE_LOG,
            "A rank may be missing from a log for many reasons, so none is blamed for that.",
        )
    if len(found.waiting) == 1 and found.waiting[0].wait.seq is not None and found.waiting[0].wait.size:
        return Words(
            f"{summary}: every rank made the same call, and it did not finish",
            "check the network and the devices, and run `hangproof doctor`. To rule out the code next time: "
            + _NEXT_TIME,
            "That is often the machine. But a log does not show a call's dtype, root or line, which may differ.",
        )
    return Words(
        f"{summary}, and the log shows no rank that stands out", "collect more next time: " + _NEXT_TIME
    )


def describe_note(note: logs.Note) -> str:
    match note:
        case logs.Gap():
            return _GAPS[note.kind].format(place=_file_name(note.quote), line=note.quote.line)
        case logs.UnknownSize(at_least):
            return f"the log does not give the world size, which is taken to be {at_least}"
        case logs.Restarted(attempts):
            return f"the log has {attempts} attempts that failed, and this is about the last"
        case logs.InnocentRootCause(rank):
            return f'torchrun\'s "Root Cause" names rank {rank} only because it saw that one exit first'
        case logs.PrintedException(failure):
            place = f"{_file_name(failure.quote)}:{failure.quote.line}"
            return f"{place} has a traceback that did not end the job: {name_exception(failure.raised)}"
        case logs.StacksAt(cited):
            places = (f"{_file_name(quote)}:{quote.line} ({name_ranks(ranks)})" for ranks, quote in cited)
            return f"stacks were read at {', '.join(places)}"
        case logs.Unread(problem):
            return problem


def evidence(found: logs.Found, cwd: str) -> list[Line]:
    """The log's own lines."""
    lines = [indented("In the log:")] if found.cited else []
    for cited in found.cited:
        lines.append(indented(f"  {name_cited(cited, cwd)}")._replace(wraps=False))
        lines.append(indented(f"    | {cited.quote.text}")._replace(gutter=8))
    return lines


def name_cited(cited: logs.Cited, cwd: str) -> str:
    """`job.log:12 (ranks 0-2)`."""
    place = f"{shortened(cited.quote.file, cwd)}:{cited.quote.line}"
    return f"{place} ({name_ranks(cited.ranks)})" if cited.ranks else place


def _file_name(quote: Quote) -> str:
    return quote.file.rpartition("/")[2]
