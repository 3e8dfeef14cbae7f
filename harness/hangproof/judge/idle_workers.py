"""A rank whose task is over waits in its pool. To the ranks that wait for it, that is as if it had exited."""

from __future__ import annotations

from dataclasses import replace

from hangproof.judge.proofs import wait_graph
from hangproof.model.history import History
from hangproof.model.notes import BetweenTasks
from hangproof.model.tasks import is_between_tasks


def as_exited(history: History) -> tuple[History, BetweenTasks | None]:
    """For a job that has stalled. A task that raised counts as its rank's failure."""
    calls = wait_graph.pending_calls(history).values()
    awaited = {rank for call in calls for rank in wait_graph.missing_ranks(history, call)}
    idle = [history.ranks[rank] for rank in sorted(awaited)]
    idle = [log for log in idle if log.running and is_between_tasks(log.main_stack)]
    if not idle:
        return history, None
    exited = {
        log.rank: replace(
            log, gone=True, exiting=True, exit_code=int(bool(log.unwinding)), failure=log.unwinding, stacks=[]
        )
        for log in idle
    }
    return replace(history, ranks={**history.ranks, **exited}), BetweenTasks(tuple(exited))
