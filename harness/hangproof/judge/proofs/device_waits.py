"""Waits on a GPU that look like a hang, and may yet end."""

from __future__ import annotations

from hangproof.judge.proofs import matching, stream_replay, wait_graph
from hangproof.model.history import Call, History, RankLog, State, Wait
from hangproof.model.operations import UNKNOWN


def may_be_buffered(call: Call) -> bool:
    """Whether the rank only gives data in this call. If there is little, NCCL lets it go on without its peers."""
    if not call.group.queues or call.operation.peer == UNKNOWN:
        return False
    is_root = call.operation.peer == call.rank
    return call.op == "send" or call.op in (("broadcast", "scatter") if is_root else ("reduce", "gather"))


def may_run_on(history: History) -> bool:
    """Whether a job that is shown to be broken may yet go on by itself."""
    if not any(log.has_queued for log in history.ranks.values()) or matching.mismatches(history):
        return False
    if entered := matching.mismatch_in_entered_calls(history):
        # A group may take long to connect in its first call, and torch checks some arguments only after that.
        return entered.one.seq == 0 and entered.one.state == entered.other.state == State.CALLED
    endless = wait_graph.endless_waits(history)
    return bool(endless) and all(may_be_buffered(wait.call) for wait in endless)


def ranks_behind_a_kernel(history: History) -> set[int]:
    """The ranks that wait for a call which lacks no peer, and which their device may not have got to yet."""
    if history.absent or not any(log.has_queued and log.waits for log in history.ranks.values()):
        return set()
    history = stream_replay.as_devices_see_it(history)
    waits = (wait for wait in history.open_waits() if wait.call.group.queues)
    return {
        wait.call.rank
        for wait in waits
        if not wait_graph.missing_ranks(history, wait.call)
        and not _is_starting(history.ranks[wait.call.rank], wait)
    }


def _is_starting(log: RankLog, wait: Wait) -> bool:
    """Whether the device is known to be in its first collective, or the host only waits for the group to connect."""
    connects = wait.is_blocking and wait.call.op != "barrier" and wait.call in log.entered_calls
    return connects or log.starting is not None
