"""How reports name a call, an exception, a moment and a fault."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hangproof import frameworks
from hangproof.model.blockers import Blocker
from hangproof.model.causes import Injection, Missed
from hangproof.model.faults import Fault
from hangproof.model.frames import Frame, Stack, innermost_user_frame
from hangproof.model.history import Call, Firing
from hangproof.model.operations import FORMING_OPS, P2P_OPS, UNKNOWN, Raised
from hangproof.model.verdict import Outcome
from hangproof.model.wording import count_of, join_words, name_ranks

POINT_NAMES = {
    "step": "optimizer step",
    "checkpoint": "checkpoint write",
    "collective": "collective",
    "read": "file read",
    "lookup": "file lookup",
}
_MOST_POINTS = 8

# Advice that is the same, whatever the evidence was.
PAIR_UP = "give each send a recv with the same tag, and have one side receive first or use isend."
START_EVERY_RANK = "start every rank, each with its own number, and the same world size, address and port."
UNBLOCK = {
    Blocker.EMPTY_QUEUE: "that line waits on an empty queue. Have its producer put in every item that is asked for.",
    Blocker.FULL_QUEUE: "that line waits on a full queue. Keep its consumer running until the last item is in.",
    Blocker.LOCK_IN_FORKED_CHILD: (
        "that line takes a lock in a forked process, where it stays locked if a thread held it at the fork. "
        'Start the process with "spawn" (a DataLoader\'s multiprocessing_context), or join such threads first.'
    ),
}


class Words(NamedTuple):
    summary: str
    fix: str = ""
    explanation: str = ""


def certainty(outcome: str, certain: bool) -> str:
    """Empty for the outcomes that are only observed."""
    if outcome not in (Outcome.HANG, Outcome.DESYNC, Outcome.TIMEOUT):
        return ""
    return "certain" if certain else "not certain"


def label(outcome: str, certain: bool) -> str:
    """`HANG (certain)`, `CRASH`."""
    return f"{outcome.upper()} ({certainty(outcome, certain)})".removesuffix(" ()")


def name_call(call: Call) -> str:
    """`broadcast (Trainer.log_dir)`, `send to rank 1`."""
    if call.op in P2P_OPS:
        peer = "any rank" if call.operation.peer == UNKNOWN else f"rank {call.operation.peer}"
        return f"{call.op} {'to' if call.op == 'send' else 'from'} {peer}"
    hidden = frameworks.hidden_call(call.site.stack)
    about = ", ".join(filter(None, [hidden and hidden.name, call.site.label and repr(call.site.label)]))
    return f"{call.op} ({about})" if about and call.op not in FORMING_OPS else call.op


def differing_arguments(call: Call, paired: Iterable[Call]) -> str:
    """`[10 float32]`: those in which the calls of the same operation differ."""
    rivals = [other for other in paired if other.op == call.op]
    arguments: list[Callable[[Call], object]] = [
        lambda c: "" if c.count == UNKNOWN or c.op in FORMING_OPS else c.own_count,
        lambda c: c.operation.dtype,
        lambda c: c.operation.reduce_op,
        lambda c: f"root {c.operation.peer}",
    ]
    differing = [str(argument(call)) for argument in arguments if len(set(map(argument, rivals))) > 1]
    return f"[{' '.join(differing)}]" if any(differing) else ""


def name_exception(raised: Raised) -> str:
    message = raised.message.strip().partition("\n")[0]
    return f"{raised.type}: {message[:200]}" if message else raised.type


def name_duration(seconds: float) -> str:
    """`40 ms`, `2.5 s`, `14 min`, `9.2 h`."""
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def name_frame(frame: Frame, cwd: str) -> str:
    return f"{shortened(frame.file, cwd)}:{frame.line} in {frame.function}"


def line_of(stack: Stack) -> str:
    """`train.py:12`, for the user's innermost frame."""
    frame = innermost_user_frame(stack)
    return f"{os.path.basename(frame.file)}:{frame.line}" if frame else ""


@functools.lru_cache(maxsize=256)
def place_of(stack: Stack) -> str:
    """The same, or the name of a call that a framework made by itself, where the user's line says nothing."""
    return frameworks.own_doing(stack) or line_of(stack)


def shortened(path: str, cwd: str) -> str:
    return os.path.normpath(path).removeprefix(os.path.normpath(cwd).rstrip("/") + "/" if cwd else "")


def moment(event: Call | Firing) -> str:
    """`, in epoch 2, after 40 optimizer steps`, as far as that is known."""
    epoch = f", in epoch {event.epoch}" if event.epoch != UNKNOWN else ""
    return epoch + (f", after {count_of(event.step, 'optimizer step')}" if event.step else "")


def name_injection(injection: Injection, cwd: str) -> str:
    fault, firings, missed = injection
    if missed:
        return f"Injected {fault.spec}: never fired, as {why_missed(fault, missed)}."
    frame = firings[0].site.user_frame
    place = f" at {name_frame(frame, cwd)}" if frame else ""
    files = list(dict.fromkeys(shortened(firing.file, cwd) for firing in firings if firing.file))
    named = f" The {'file was' if len(files) == 1 else 'files were'} {join_words(files)}." if files else ""
    ranks = name_ranks(firing.rank for firing in firings)
    return f"Injected {fault.spec}: fired on {ranks}{place}{moment(firings[0])}.{named}"


def why_missed(fault: Fault, missed: Missed) -> str:
    match missed.lacking:
        case "attempts":
            return f"the job had {count_of(missed.found, 'attempt')}"
        case "ranks":
            return f"the job had {count_of(missed.found, 'rank')}"
        case "record":
            return f"rank {missed.rank} was not recorded"
        case "points":
            key, _, name = fault.point.partition("=")
            noun = POINT_NAMES.get(key) or (f"{name} call" if name else f"{key} point")
            others = ", ".join(missed.other_points[:_MOST_POINTS])
            hint = f" (it had {others})" if others and not missed.found else ""
            return f"rank {missed.rank} had {count_of(missed.found, noun)}{hint}"
        case "data":
            if not fault.acts_on:
                return "see the rank's warning"
            return f"no {fault.acts_on[0]} that it could act on came after its point"
