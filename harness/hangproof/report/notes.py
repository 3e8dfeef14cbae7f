"""The words for each note. mypy reports a note that has none as a missing return."""

from __future__ import annotations

import os

from hangproof.model import notes
from hangproof.model.ownership import OWN_CODE
from hangproof.model.wording import name_missing, name_ranks, name_signal, with_article
from hangproof.report import attached, causes, logs, silent
from hangproof.report.phrases import line_of, name_call, name_duration, name_frame


def describe(note: notes.Note) -> str:
    match note:
        case notes.InsideTry(line):
            return f"a rank also misses this call when the `try` on line {line} swallows an exception"
        case notes.WatchdogAborted(ranks, seconds):
            aborted = f"torch's watchdog aborted {name_ranks(ranks)} at the group's timeout of {seconds:g} s"
            return f"{aborted}. That is only a symptom"
        case notes.HandledSignal(rank, signal):
            return f"rank {rank} handled {name_signal(signal)} and went on"
        case notes.KilledWhenDone(ranks):
            return f"the launcher killed {name_ranks(ranks)} after the last collective, and reported success"
        case notes.Rescued(ranks):
            return (
                f"without hangproof, {name_ranks(ranks)} would probably have hung at teardown: a DDP model was "
                "freed after destroy_process_group(), while gloo was still at work. Delete the model first"
            )
        case notes.LastWait((ranks, call, _), missing):
            waiting = f"{name_ranks(ranks)} {'were' if ranks[1:] else 'was'} waiting"
            return f"where the record ends, {waiting} in {name_call(call)} for {name_ranks(missing)}"
        case notes.OtherAttempt(number, total, outcome, evidence):
            return f"attempt {number} of {total} ended as {outcome}: {causes.describe(evidence).summary}"
        case notes.SlowRanks(slow):
            return _slow_ranks(slow)
        case notes.MayDrift(sign):
            return silent.warning(sign)
        case notes.Compared():
            return silent.compared(note)
        case notes.ComparisonStopped(step, reason):
            return f"nothing was compared after optimizer step {step}: {reason}"
        case notes.AboutLog(about_log):
            return logs.describe_note(about_log)
        case notes.AboutAttach(about_attach):
            return attached.describe_note(about_attach)
        case notes.AlsoFound(evidence):
            return causes.describe(evidence).summary
        case notes.FaultRole(role):
            match role:
                case "is the failure":
                    return "this is the injected fault itself, and shows no bug in the job"
                case "exposed a bug":
                    return "the fault only set this off. The bug is in the job, at the line above"
                case "led to a crash":
                    return "this failure follows from the injected fault, and no divergence came before it"
        case notes.LeftRunning(grace):
            until = f", and will be ended after {grace:g} s in which nothing moves" if grace else ""
            return f"the job has been left running{until}"
        case notes.LeftToRestart(in_notebook):
            then = "the notebook left running" if in_notebook else "torchrun left to start them again"
            return f"the ranks will be killed, and {then}"
        case notes.BetweenTasks(ranks):
            return f"{name_ranks(ranks)} did not exit, but went back to the pool while the others waited"
        case notes.SilentNode(folder):
            return f"the node that writes {folder} has gone silent, so its record may be stale"
        case notes.NoRecord(nodes):
            return f"there is no record of {name_missing(nodes)}"
        case notes.LedgerGap(ranks, reason):
            return f"{name_ranks(ranks)} could not be judged: {reason}"
        case notes.NoSource(file):
            return (
                f"the source of {os.path.basename(file)} is neither in the record nor on this machine, "
                "so the choice of rank and line rests on the calls alone"
            )
        case notes.EditedSource(file, is_shown_as_loaded):
            shown = "the lines above are those that ran" if is_shown_as_loaded else "its lines may have moved"
            return f"{os.path.basename(file)} was edited after the job started; {shown}"
        case notes.InsideAPackage(package):
            return (
                f"the ranks parted inside the package {package}. To see its lines, set {OWN_CODE}={package}"
            )
        case notes.BeganEarlier(ranks):
            return f"the oldest calls of {name_ranks(ranks)} are no longer in the record, so it may have begun earlier"
        case notes.Unreadable(error, hides_ending):
            return f"{error}, so how the run ended is not known" if hides_ending else error
        case notes.EarlierVerdict(outcome, summary):
            return f"when it ran, the verdict was {outcome}: {summary}"[:1000]
        case notes.DumpLimit(limit):
            match limit:
                case "not simultaneous":
                    return (
                        "each dump is of its own moment, "
                        "so a rank that seems to lack a call may only have dumped earlier"
                    )
                case "gloo":
                    return "gloo's dumps do not show sends and receives, or whether a call timed out"
                case "marked late":
                    return (
                        "this backend marks a call as finished some time after it is. If the dumps were taken "
                        "while the job hung, check the network and the devices"
                    )
                case "only unfinished":
                    return "the dumps leave out finished calls, so an earlier divergence would not show"
        case notes.GpuStopped(ranks, sign):
            match sign:
                case "passed":
                    what = "has not finished several calls that its peers have"
                case "left alone":
                    what = "has not finished a call that all its peers have"
                case "not started":
                    what = "has not begun its next call, although no unfinished call comes before it"
            return (
                f"{'each of ' if ranks[1:] else ''}{name_ranks(ranks)} {what}. Its GPU has probably failed or "
                "is stuck in a kernel: look for a CUDA error in its output, and for an Xid in `dmesg`"
            )
        case notes.NoDump(ranks):
            return f"there is no record of {name_ranks(ranks)}, which may have failed too, or only waited"
        case notes.OtherLine(culprits, frame):
            which = f"the hang of {name_ranks(culprits)}" if culprits else "a further hang"
            return f"{which} is at {name_frame(frame, '')}"
        case notes.DumpEndsEarly(ranks, op, passed_by):
            return (
                f"the record of {name_ranks(ranks)} ends before {with_article(op)} that {name_ranks(passed_by)} "
                "got past: that dump is older, or the errors were caught"
            )
        case notes.DumpsWrapped(ranks, lost):
            return (
                f"the ring buffer of {name_ranks(ranks)} wrapped and lost up to {lost:,} calls, "
                "so the ranks may have diverged earlier (TORCH_FR_BUFFER_SIZE sets its size)"
            )
        case notes.DumpsReadInPart(calls):
            return f"only the last {calls:,} calls of each rank were read"
        case notes.DumpsAreNewer(version):
            return f"the dumps have a newer format, {version}; what it adds was passed over"
        case notes.DumpsLackStacks(ranks):
            return (
                f"there are no stacks for {name_ranks(ranks)}, so no lines: only a pickled dump has them, "
                "and only if it was written with stack traces"
            )


def _slow_ranks(slow: tuple[notes.SlowRank, ...]) -> str:
    call, usually_by, seconds, out_of = slow[0]
    line = line_of(call.site.stack)
    late = (
        f"rank {call.rank} is slow: it comes about {name_duration(usually_by)} after the others to "
        f"{name_call(call)}{line and f' at {line}'}, which {'may have cost' if call.group.queues else 'cost'} "
        f"{name_duration(seconds)} in {name_duration(out_of)} ({seconds / out_of:.0%})"
    )
    if others := [other.call.rank for other in slow[1:]]:
        late += f". So {'are' if others[1:] else 'is'} {name_ranks(others)}, by up to {name_duration(slow[1].seconds)}"
    if call.group.queues:
        late += (
            ". These are the times at which the hosts queued the call; their GPUs may still have been busy"
        )
    return late
