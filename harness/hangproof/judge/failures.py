"""Ranks that raised, died or were interrupted."""

from __future__ import annotations

import signal

from hangproof import frameworks
from hangproof.judge import stalls
from hangproof.judge.places import places_of
from hangproof.judge.proofs import wait_graph
from hangproof.model import causes
from hangproof.model.findings import Finding
from hangproof.model.frames import innermost_user_frame, user_frames
from hangproof.model.history import History, RankLog
from hangproof.model.verdict import Outcome


def failed_ranks(history: History, own_fault: bool) -> list[RankLog]:
    """Failed ranks, the first first: those that failed by themselves, or those that a peer brought down."""
    failed = [log for log in history.ranks.values() if wait_graph.has_failed(log)]
    chosen = [log for log in failed if wait_graph.failed_for_a_peer(history, log) != own_fault]
    # A rank that died without a word cannot have been reacting to one that raised.
    return sorted(chosen, key=lambda log: log.failure.time if log.failure else 0.0)


def crash(history: History, own_fault: bool) -> Finding | None:
    """Blame the first of those ranks, and all that failed in the same way."""
    failed = failed_ranks(history, own_fault)
    if not failed:
        return None
    first = failed[0]
    ranks = tuple(sorted(log.rank for log in failed if _how_it_failed(log) == _how_it_failed(first)))
    raised, code = first.failure, first.exit_code or 0
    stack = raised.stack + user_frames(raised.origin)[-1:] if raised else first.main_stack
    places = places_of((first.rank, frame) for frame in reversed(user_frames(stack)))
    if raised and raised.type != "SystemExit":
        return Finding(
            Outcome.CRASH, causes.UncaughtException(ranks, raised), True, ranks, places, raised=raised
        )
    if code < 0 or first.vanished:
        without_warning = code == -signal.SIGKILL or (first.vanished and not first.main_stack)
        return Finding(Outcome.CRASH, causes.Killed(ranks, -code, without_warning), True, ranks, places)
    return Finding(Outcome.CRASH, causes.ExitedWithStatus(ranks, code), True, ranks, places)


def lost_node(history: History) -> Finding | None:
    """A node has gone silent, and ranks elsewhere miss it. Its ledgers only end early, so no line is to blame."""
    lost = {rank: log.node for rank, log in history.ranks.items() if log.is_on_a_lost_node and log.running}
    if not lost or wait_graph.endless_waits(history):
        return None
    waiting = {rank: call for rank, call in wait_graph.pending_calls(history).items() if rank not in lost}
    is_disconnected = any(
        log.failure and frameworks.is_lost_peer(log.failure) for log in history.ranks.values()
    )
    if not waiting and not is_disconnected:
        return None
    evidence = causes.NodeLost(lost, is_disconnected, stalls.waiters_for(history, waiting, lost))
    return Finding(Outcome.CRASH, evidence, certain=False, culprits=tuple(lost))


def exited_on_signal(history: History) -> Finding | None:
    """A rank that handled a signal and then left through `exit` did not finish, whatever its status."""
    logs = [log for log in history.ranks.values() if log.signals and _left_early(history, log)]
    if not logs:
        return None
    ranks = tuple(log.rank for log in logs)
    places = places_of((log.rank, innermost_user_frame(log.failure.stack)) for log in logs if log.failure)
    return Finding(Outcome.INTERRUPTED, causes.Signalled(ranks, logs[0].signals[0]), True, ranks, places)


def _left_early(history: History, log: RankLog) -> bool:
    if log.failure is None:
        return log.exit_code == 0 and not log.exiting  # through os._exit
    if log.chose_to_exit and not log.exit_code:  # as in `sys.exit(main())`, unless that cuts something short
        return any(
            block.kind == "loop" or (block.kind == "branch" and frame.function != "<module>")
            for frame in user_frames(log.failure.stack)
            for block in history.sources.blocks(frame)
        )
    return log.failure.type in ("SystemExit", "KeyboardInterrupt")


def _how_it_failed(log: RankLog) -> object:
    if log.failure is None:
        return log.exit_code
    status = log.exit_code if log.failure.type == "SystemExit" else None
    return log.failure.type, innermost_user_frame(log.failure.stack), status
