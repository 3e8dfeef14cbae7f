"""Under NCCL a host runs ahead of its device. Work out where each device is stuck, and judge that."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterable
from dataclasses import replace

from hangproof.judge.proofs import lockstep, wait_graph
from hangproof.model.history import LONG_TIMEOUT, Call, History, Position, RankLog, State, Wait


def as_devices_see_it(history: History) -> History:
    """The history as gloo would have left it: each rank waits in its first call that cannot finish."""
    stuck = _stuck_calls(history)
    if not stuck:
        return history
    # Calls on two streams can pass each other, and NCCL buffers small sends. So their order proves nothing.
    timeout = LONG_TIMEOUT if wait_graph.endless_waits(history) else 0.0
    view = replace(
        history,
        ranks=dict(history.ranks),
        paired={group: dict(by_seq) for group, by_seq in history.paired.items()},
        next_seq={group: dict(by_rank) for group, by_rank in history.next_seq.items()},
    )
    for rank, call in stuck.items():
        log, (calls, later) = history.ranks[rank], history.split(rank, _held_at(call))
        for late in (late for late in reversed(later) if late.is_collective):
            paired = view.paired[late.group]
            if (row := paired.get(late.seq)) is not None:
                if row is history.paired[late.group][late.seq]:
                    row = paired[late.seq] = dict(row)
                row.pop(rank, None)
            view.next_seq[late.group][rank] = late.seq
        waited = call if call.is_collective else replace(call, partner=None)
        view.ranks[rank] = replace(log, calls=calls, waits={call.thread: Wait(waited, call.site, timeout)})
    return view


def _stuck_calls(history: History) -> dict[int, Call]:
    """Let the devices run until none can go on, and return the call that each is left at."""
    calls = lockstep.calls_after(history)
    queues = {rank: queue for rank, log in history.ranks.items() if (queue := _queue_of(log, calls[rank]))}
    # Of each collective that every member has made, the calls that were not reached when it was last looked at.
    unreached: dict[Position, list[Call]] = {}
    incomplete: set[Position] = set()  # the collectives that some member has not made

    def is_reached(call: Call | None) -> bool:
        queue = queues.get(call.rank) if call else None
        return call is None or call.number <= (_held_at(queue[0]) if queue else math.inf)

    def can_finish(call: Call) -> bool:
        if not call.is_collective:
            is_answered = not wait_graph.missing_ranks(history, call) and call not in (
                history.oversized or ()
            )
            return is_answered and is_reached(call.partner)
        if (others := unreached.get(position := Position(call.group, call.seq))) is None:
            has_aborted = history.ranks[call.rank].has_aborted(call.group)  # then it alone misses nobody
            if (position in incomplete and not has_aborted) or wait_graph.missing_ranks(history, call):
                incomplete.add(position)
                return False
            others = list(history.calls_at(*position).values())
            if not has_aborted:
                unreached[position] = others
        while others and is_reached(others[-1]):
            others.pop()
        return not others

    moved = True
    while moved:
        moved = False
        for queue in queues.values():
            while queue and can_finish(queue[0]):
                queue.popleft()
                moved = True
    return {rank: queue[0] for rank, queue in queues.items() if queue}


def _queue_of(log: RankLog, made: Iterable[Call]) -> deque[Call]:
    """The calls that the rank's device has to get past, in order."""
    if log.gone or not log.has_queued:
        return deque()
    calls = [call for call in made if call.group.queues]
    # A barrier returns only once the device has got that far.
    drained = max((c.number for c in calls if c.op == "barrier" and c.state == State.DONE), default=0)
    unfinished = (call for call in calls if call.state <= State.ACCEPTED and _held_at(call) > drained)
    return deque(sorted(unfinished, key=_held_at))


def _held_at(call: Call) -> int:
    return call.number if call.state == State.CALLED else call.held_at  # the host is still in it
