"""Nothing moves, and the ledgers do not prove why. The stacks say where."""

from __future__ import annotations

from hangproof.judge import waiting
from hangproof.judge.explaining import name_call, places_of
from hangproof.model.diagnosis import Diagnosis, Ending
from hangproof.model.frames import Frame, innermost_user_frame
from hangproof.model.history import Call, History, RankLog
from hangproof.model.operations import STORE_WAIT
from hangproof.model.verdict import Cause, Outcome
from hangproof.model.wording import join_words, name_missing, name_ranks

FIND_THE_FOLDERS = "watch every node with one shared --out, or give all their folders to `hangproof explain`."
_SAME_RENDEZVOUS = "start every rank, each with its own number, and the same world size, address and port."


def diagnose_stall(history: History, ending: Ending) -> Diagnosis:
    """No rank is known to lack a peer's call."""
    pending = waiting.pending_calls(history)
    alive = [rank for rank, log in history.ranks.items() if not log.gone and not log.absent]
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
        return _rendezvous(history, pending, ending)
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


def where(log: RankLog) -> list[Frame | None]:
    """A rank's lines, as seen from outside. A stuck worker or thread says more than what waits for it."""
    if not log.stacks and not log.gone:  # it could not answer, so take its last recorded line
        calls = [wait.call for wait in log.waits.values()] or list(log.calls)[-1:]
        return [call.site.user_frame for call in calls]
    main = innermost_user_frame(log.main_stack)
    waits_in_library = not log.main_stack or bool(log.main_stack[-1].library)
    others = [innermost_user_frame(entry.stack) for entry in log.stacks if entry.thread != "main"]
    # A forked worker's stack starts with the frames that its parent had.
    others = [frame for frame in others if frame != main]
    return [*others, main] if waits_in_library else [main, *others]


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
    if waiters:
        call = next(iter(waiters.values()))
        summary += f", while {name_ranks(waiters)} waited in {name_call(call)}"
    candidates = [(log.rank, frame) for log in logs for frame in where(log)]
    candidates += [
        (rank, call.site.user_frame) for rank, call in sorted(pending.items(), key=lambda p: p[0] in waiters)
    ]
    return Diagnosis(Outcome.HANG, cause, False, summary, tuple(ranks), places_of(candidates), fix=fix)


def _rendezvous(history: History, pending: dict[int, Call], ending: Ending) -> Diagnosis:
    addresses: dict[str, list[int]] = {}
    for rank, call in pending.items():
        addresses.setdefault(call.site.label, []).append(rank)
    summary = f"{name_ranks(pending)} waited for {ending.seconds:g} s in init_process_group"
    candidates = [(rank, call.site.user_frame) for rank, call in pending.items()]
    culprits = history.absent
    if culprits:
        summary += f", and {missing(history)} did not come"
        # A process that is still running the user's code, elsewhere, may be the rank. Its parent is not.
        candidates[:0] = [(rank, frame) for rank, frame in outside(history) if rank >= 0]
    elif named := [f"{name_ranks(ranks)} at {address}" for address, ranks in addresses.items() if address]:
        summary += f": {join_words(named[:3])}"
        culprits = sorted(pending)
    places = places_of(candidates)
    return Diagnosis(
        Outcome.HANG, Cause.RENDEZVOUS, False, summary, tuple(culprits), places, fix=_SAME_RENDEZVOUS
    )
