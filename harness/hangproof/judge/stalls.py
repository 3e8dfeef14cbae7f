"""Nothing moves, and the ledgers do not prove why. The stacks say where."""

from __future__ import annotations

from collections.abc import Container

from hangproof import frameworks
from hangproof.judge import waiting
from hangproof.judge.explaining import name_call, name_exception, places_of
from hangproof.model.diagnosis import Diagnosis, Ending
from hangproof.model.frames import Frame, innermost_user_frame
from hangproof.model.history import Call, History, RankLog, State
from hangproof.model.operations import STORE_WAIT, Raised
from hangproof.model.verdict import Cause, Outcome
from hangproof.model.wording import join_words, name_missing, name_ranks

FIND_THE_FOLDERS = "watch every node with one shared --out, or give all their folders to `hangproof explain`."
_SAME_RENDEZVOUS = "start every rank, each with its own number, and the same world size, address and port."


def diagnose_stall(history: History, ending: Ending) -> Diagnosis:
    """No rank is known to lack a peer's call."""
    pending = waiting.pending_calls(history)
    alive = [rank for rank, log in history.ranks.items() if log.running]
    if not alive:
        summary = f"no rank was running, and the command made no progress for {ending.seconds:g} s"
        fix = "see what it waits for; a launcher may be waiting for its other nodes."
        return Diagnosis(
            Outcome.HANG, Cause.STALLED_RANK, False, summary, places=places_of(outside(history)), fix=fix
        )
    elsewhere = [rank for rank in alive if rank not in pending or pending[rank].op == STORE_WAIT]
    if elsewhere:
        return held_up_by(history, elsewhere, pending, ending)
    call = next(iter(pending.values()))
    if call.op == "init_process_group":
        return rendezvous(history, pending, ending)
    places = places_of((rank, call.site.user_frame) for rank, call in pending.items())
    if history.absent:
        summary = (
            f"{name_ranks(pending)} waited for {ending.seconds:g} s in {name_call(call)}, "
            f"and there is no record of {missing(history)}"
        )
        return Diagnosis(
            Outcome.HANG, Cause.MISSING_RECORD, False, summary, places=places, fix=FIND_THE_FOLDERS
        )
    summary = (
        f"{name_ranks(pending)} agreed on {name_call(call)}, but it did not finish in {ending.seconds:g} s"
    )
    fix = "check the network and the devices; if the call is only slow, raise --stall."
    return Diagnosis(Outcome.HANG, Cause.STALLED_COLLECTIVE, False, summary, places=places, fix=fix)


def missing(history: History) -> str:
    return name_missing({rank: history.ranks[rank].node for rank in history.absent})


def outside(history: History) -> list[tuple[int, Frame | None]]:
    """The lines of processes that are no ranks, or not yet."""
    rank = history.absent[0] if len(history.absent) == 1 else -1
    return [(rank, innermost_user_frame(stack)) for stack in history.bystanders]


def where(log: RankLog, ordinary: Container[tuple[str, str]] = ()) -> list[Frame | None]:
    """A rank's lines, as seen from outside. A stuck worker or thread says more than what waits for it.

    `ordinary` has the functions in which ranks that are not stuck also have a thread or a child.
    """
    if not log.stacks and not log.gone:  # it could not answer, so take its last recorded line
        calls = [wait.call for wait in log.waits.values()] or list(log.calls)[-1:]
        return [call.site.user_frame for call in calls]
    main = innermost_user_frame(log.main_stack)
    waits_in_library = not log.main_stack or bool(log.main_stack[-1].library)
    awaited: list[Frame] = []
    rest: list[Frame] = []
    for stack, thread in log.stacks[1:]:
        frame = innermost_user_frame(stack)
        if frame and frame != main:  # a forked worker's stack starts with the frames that its parent had
            idle = (frame.file, frame.function) in ordinary and (thread == "thread" or stack[-1].library)
            (awaited if waits_in_library and (main is None or not idle) else rest).append(frame)
    return [*awaited, main, *rest]


def _exception_behind(history: History, log: RankLog, call: Call | None) -> tuple[Raised, str] | None:
    """One that is on its way out, held up by a `finally` or a `with`, or one that ended a thread it waits for."""
    raised = (call and call.handling) or log.unwinding
    if raised and raised.stack and raised.type != "SystemExit" and not frameworks.is_symptom(raised):
        catcher, blocks = raised.stack[0], history.sources.blocks
        tries = {block.header for block in blocks(catcher) if block.catches}
        now = [frame for frame in log.main_stack if frame._replace(line=catcher.line) == catcher]
        if not any(
            block.kind == "branch" and block.header in tries for frame in now for block in blocks(frame)
        ):
            return raised, "raised {}, and is held up on its way out"
    if log.thread_failure and log.main_stack and log.main_stack[-1].library == "python":
        return log.thread_failure, "lost a thread to {}, and still waits"
    return None


def held_up_by(history: History, ranks: list[int], pending: dict[int, Call], ending: Ending) -> Diagnosis:
    logs = [history.ranks[rank] for rank in ranks]
    waiters = {rank: call for rank, call in pending.items() if rank not in ranks}
    how_long = f" for {ending.seconds:g} s" if ending.reason == "stall" else ""
    cause, summary = Cause.STALLED_RANK, f"{name_ranks(ranks)} made no progress{how_long}"
    fix = "see what that line waits for. If it is only slow, raise --stall."
    if ending.reason != "stall":
        summary, fix = f"{name_ranks(ranks)} did not arrive in time", "see what that line waits for."
    if any(rank in pending and pending[rank].op == STORE_WAIT for rank in ranks):
        cause, summary = (
            Cause.STORE_WAIT,
            f"{name_ranks(ranks)} waited{how_long} for a key that no rank has set",
        )
        fix = "set the key on every path that its owner can take."
    elif logs and all(log.exiting for log in logs):
        cause, summary = Cause.BLOCKED_EXIT, f"{name_ranks(ranks)} finished, but could not exit{how_long}"
        fix = "stop the threads and child processes that are still running, or make them daemons."
    raised, first = None, []
    for log in logs:
        if behind := _exception_behind(history, log, pending.get(log.rank)):
            raised, ranks, cause = behind[0], [log.rank], Cause.HIDDEN_EXCEPTION
            summary = f"rank {log.rank} {behind[1].format(name_exception(raised))}"
            first = [(log.rank, innermost_user_frame(raised.stack))]
            fix = "fix the exception, and wait for nothing that it prevents."
            break
    if waiters:
        call = next(iter(waiters.values()))
        summary += f", while {name_ranks(waiters)} waited in {name_call(call)}"
    others = (entry.stack for rank in waiters for entry in history.ranks[rank].stacks[1:])
    ordinary = {(frame.file, frame.function) for frame in map(innermost_user_frame, others) if frame}
    candidates = first + [(log.rank, frame) for log in logs for frame in where(log, ordinary)]
    candidates += [
        (rank, call.site.user_frame) for rank, call in sorted(pending.items(), key=lambda p: p[0] in waiters)
    ]
    return Diagnosis(
        Outcome.HANG, cause, False, summary, tuple(ranks), places_of(candidates), fix=fix, raised=raised
    )


def rendezvous(history: History, pending: dict[int, Call], ending: Ending) -> Diagnosis:
    addresses: dict[str, list[int]] = {}
    for rank, call in pending.items():
        addresses.setdefault(call.site.label, []).append(rank)
    how = "to connect, after" if all(call.state == State.DONE for call in pending.values()) else "in"
    summary = f"{name_ranks(pending)} waited for {ending.seconds:g} s {how} init_process_group"
    candidates = [(rank, call.site.user_frame) for rank, call in pending.items()]
    culprits = history.absent or sorted(pending)
    if history.absent:
        summary += f", and {missing(history)} did not come"
        # A process that is still running the user's code, elsewhere, may be the rank. Its parent is not.
        candidates[:0] = [(rank, frame) for rank, frame in outside(history) if rank >= 0]
    elif named := [f"{name_ranks(ranks)} at {address}" for address, ranks in addresses.items() if address]:
        summary += f": {join_words(named[:3])}"
    places = places_of(candidates)
    return Diagnosis(
        Outcome.HANG, Cause.RENDEZVOUS, False, summary, tuple(culprits), places, fix=_SAME_RENDEZVOUS
    )
