"""The words for what was found in the stacks of a job without a ledger."""

from __future__ import annotations

import os
from collections.abc import Sequence

from hangproof import frameworks
from hangproof.model import attached
from hangproof.model.attached import Alike, Doing, State
from hangproof.model.frames import user_frames
from hangproof.model.operations import P2P_OPS
from hangproof.model.wording import join_words, name_ranks
from hangproof.report.document import Line, align, indented
from hangproof.report.phrases import PAIR_UP, START_EVERY_RANK, UNBLOCK, Words

_MOST_NAMED = 3  # sets of ranks, in a sentence
_MOST_ROWS = 16
_MOST_FRAMES = 4
_LOOK_AGAIN = "If it may only be slow, look again later."
_SPINNING = (
    "A host spins while it waits for its GPU. That may be in a long kernel, "
    "or in a collective that cannot finish."
)
# For one rank, and for several.
_VERBS = {
    Doing.COLLECTIVE: ("waits in", "wait in"),
    Doing.DEVICE: ("computes or waits for its GPU", "compute or wait for their GPUs"),
    Doing.STORE: ("waits for a key in the store", "wait for a key in the store"),
    Doing.BLOCKED: ("stands still outside any collective", "stand still outside any collective"),
    Doing.POLLING: ("polls in a loop", "poll in a loop"),
    Doing.SLEEPING: ("sleeps", "sleep"),
    Doing.TIMING_OUT: ("is about to catch a timeout", "are about to catch a timeout"),
    Doing.STOPPED: ("is stopped by a signal or a debugger", "are stopped by a signal or a debugger"),
    Doing.EXITING: ("has finished but cannot exit", "have finished but cannot exit"),
    Doing.EXITED: ("has exited", "have exited"),
    Doing.WORKING: ("is busy", "are busy"),
    Doing.UNKNOWN: ("is in no known wait", "are in no known wait"),
}


def describe(found: attached.Found) -> Words:
    doing = _name_sets(found.sets)
    match found:
        case attached.Working(sets, wakes_in):
            if wakes_in is not None:
                return Words(f"the job is working: {doing}", "", f"The sleep ends in {wakes_in:.1f} s.")
            is_awaited = any(each.state.doing != Doing.WORKING for each in sets)
            why = "A rank that loops for ever is busy too. Look again later, to see whether it has got any further."
            return Words(f"the job is working: {doing}", "", why if is_awaited else "")
        case attached.HeldUp(sets, blocker):
            unblock = UNBLOCK[blocker] if blocker else "see what that line waits for."
            fixes = {
                Doing.STORE: "set the key on every path that its owner can take.",
                Doing.EXITING: "stop the threads and child processes that are still running, or make them daemons.",
                Doing.STOPPED: "let it go on, with `kill -CONT` or in the debugger.",
            }
            return Words(doing, fixes.get(sets[0].state.doing, f"{unblock} {_LOOK_AGAIN}"))
        case attached.Apart(sets, condition):
            return _apart(doing, sets, condition.line if condition else None)
        case attached.Together(sets, unseen):
            if unseen:
                fix = f"take the stacks of {name_ranks(unseen)} too: the others may be waiting for that."
                return Words(f"{doing}, and there is no stack of {name_ranks(unseen)}", fix)
            return _together(doing, sets[0].state)
        case attached.CannotTell(sets):
            if not sets:
                return Words("there is no stack of any rank")
            spins = any(each.state.doing == Doing.DEVICE for each in sets)
            summary = f"the stacks do not show whether the job hangs or is only slow: {doing}"
            return Words(
                summary, "look again later, to see whether it has moved.", _SPINNING if spins else ""
            )


def describe_note(note: attached.Note) -> str:
    match note:
        case attached.Watched(seconds):
            return f"the job was watched for {seconds:.1f} s, and has been left running"
        case attached.Unseen(ranks):
            return (
                f"there is no record of {name_ranks(ranks)}. Run `hangproof attach --out DIR` on each node, "
                "and give the folders to `hangproof explain`"
            )
        case attached.Differs(name, frame, values):
            alike: dict[str, list[int]] = {}
            for rank, value in values.items():
                alike.setdefault(f"{value:.6g}" if isinstance(value, float) else str(value), []).append(rank)
            rarest = sorted(alike.items(), key=lambda pair: len(pair[1]))
            parts = [f"{value} on {name_ranks(ranks)}" for value, ranks in rarest]
            parts[_MOST_NAMED:] = ["others on the rest"] if parts[_MOST_NAMED:] else []
            return f"in {frame.function}, `{name}` is {join_words(parts)}"
        case attached.NotInjected(ranks, reason, error):
            return f"there is no Flight Recorder dump of {name_ranks(ranks)}: {_why_no_dump(reason, error)}"
        case attached.MayInject():
            return (
                "stacks do not show the ranks' earlier calls. `hangproof attach --inject` fetches those, "
                "at a small risk to the job"
            )
        case attached.NumberedByStart():
            return (
                "no launcher gave the ranks' numbers, so they are numbered in the order in which they started"
            )
        case attached.TakenApart(seconds):
            return f"the nodes were looked at {seconds:.0f} s apart, so the job may have moved in between"


def evidence(found: attached.Found, cwd: str) -> list[Line]:
    """A row for each set of ranks, unless the headline says it all."""
    if len(found.sets) < 2 and not isinstance(found, attached.Working):
        return []
    return list(map(indented, align([[name_ranks(ranks), *cells] for ranks, cells in chains(found)])))


def chains(found: attached.Found) -> list[tuple[tuple[int, ...], tuple[str, ...]]]:
    """Each set of ranks, with what it is doing and its way there through the user's frames."""
    return [(tuple(ranks), (_name_state(state), _chain(state))) for ranks, state in found.sets[:_MOST_ROWS]]


def _apart(doing: str, sets: Sequence[Alike], condition: int | None) -> Words:
    hidden = frameworks.hidden_call(sets[0].state.stack)
    if condition is not None:
        why = f"That call is under a condition on the rank, at line {condition}."
        fix = (
            hidden.fix
            if hidden
            else "make the call on every rank, and keep only its use under the condition."
        )
        return Words(doing, fix, f"{why} {hidden.explanation}" if hidden else why)
    if any(each.state.op in P2P_OPS for each in sets):
        return Words(doing, PAIR_UP)
    fix = "find where the ranks parted: each has to make the same calls, in the same order."
    return Words(doing, fix, _SPINNING if any(each.state.doing == Doing.DEVICE for each in sets) else "")


def _together(doing: str, state: State) -> Words:
    op = state.op
    if state.queued:
        why = f"The collective on line {state.queued.line} depends on the rank, and the GPUs may still be in it."
        return Words(
            doing, f"have every rank make that call, in the same order. {_LOOK_AGAIN}", f"{why} {_SPINNING}"
        )
    if op in P2P_OPS:
        other = "receives" if op == "send" else "sends"
        return Words(f"{doing}, and none {other}", "have one side receive first, or use isend and irecv.")
    if op == "init_process_group":
        return Words(doing, START_EVERY_RANK)
    return Words(
        doing,
        "compare the ranks' earlier calls. If those agree, check the network and the devices.",
        "Ranks on one line may still be in different steps, or pass different groups or sizes.",
    )


def _why_no_dump(reason: attached.NoDumpReason, error: str) -> str:
    match reason:
        case "job is working":
            return "nothing is injected into a job that is working"
        case "not blocked":
            return "only a rank that is safely blocked is injected"
        case "GIL is held":
            return "a thread holds the GIL, so no Python can run there"
        case "no answer":
            return "it did not come within the time limit"
        case "recorder is off":
            return (
                f"it is empty in this torch {error}. It holds no sends or receives of gloo's, and older releases "
                "have it off by default, or have none for gloo. Next time, set "
                "TORCH_FR_BUFFER_SIZE=2000 (TORCH_NCCL_TRACE_BUFFER_SIZE in older releases), or use `hangproof watch`"
            )
        case "failed":
            return error


def _name_sets(sets: Sequence[Alike]) -> str:
    """`rank 1 waits in barrier, while rank 0 waits in DDP's backward`."""
    alike: dict[tuple[Doing, str], list[int]] = {}
    for ranks, state in sets:
        alike.setdefault((state.doing, _name_call(state)), []).extend(ranks)
    parts = [
        f"{name_ranks(ranks)} {_VERBS[doing][len(ranks) > 1]} {call}".rstrip()
        for (doing, call), ranks in list(alike.items())[:_MOST_NAMED]
    ]
    if len(parts) == 1 and len(sets) > 1 and sets[0].state.doing != Doing.WORKING:
        return f"{parts[0]}, at different lines"
    return ", while ".join(filter(None, [*parts[:1], join_words(parts[1:])]))


def _name_call(state: State) -> str:
    if state.doing != Doing.COLLECTIVE:
        return ""
    hidden = frameworks.hidden_call(state.stack)
    if state.op == "wait":
        return "an asynchronous call"
    if state.op in ("", "backward"):
        return hidden.name if hidden else state.op or "a collective"
    return f"{state.op} ({hidden.name})" if hidden else state.op


def _name_state(state: State) -> str:
    words = {Doing.DEVICE: "spinning", Doing.STORE: "store", Doing.UNKNOWN: "no known wait"}
    return _name_call(state) or words.get(state.doing, state.doing.name.lower().replace("_", " "))


def _chain(state: State) -> str:
    frames = user_frames(state.stack)[-_MOST_FRAMES:]
    return " > ".join(
        f"{os.path.basename(f.file)}:{f.line} {f.function}".removesuffix(" <module>") for f in frames
    )
