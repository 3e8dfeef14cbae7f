"""What each rank of a running job is doing, and how fast it gets on."""

from __future__ import annotations

from collections.abc import Mapping

from hangproof.judge.proofs import matching, stream_replay, wait_graph
from hangproof.model.history import Call, History, RankLog, State
from hangproof.model.status import RankStatus

_RATE_SECONDS, _RATE_STEPS = 10.0, 2  # a rate is taken over at least this much
_MOST_CALLS = 200_000  # of all ranks together


def of_ranks(history: History, steps: Mapping[int, int], now: float) -> tuple[RankStatus, ...]:
    """`steps` has the optimizer steps that each rank has finished."""
    queued = wait_graph.pending_calls(stream_replay.as_devices_see_it(history))
    for mismatch in matching.mismatches(history):  # everybody has made a call there, but none can finish
        calls = history.calls_at(mismatch.one.group, mismatch.one.seq) if mismatch.blocks else {}
        queued |= {rank: call for rank, call in calls.items() if call.state <= State.ACCEPTED}
    by_steps, most = any(steps.values()), _MOST_CALLS // len(history.ranks)
    statuses = []
    for rank, log in sorted(history.ranks.items()):
        step = steps.get(rank, 0)
        rate = _rate(log, step if by_steps else None, now, most) if log.running else None
        doing = _doing(history, log, queued.get(rank), now)
        statuses.append(doing._replace(step=step, calls=log.collectives, rate=rate))
    return tuple(statuses)


def _doing(history: History, log: RankLog, pending: Call | None, now: float) -> RankStatus:
    if not log.running:
        return RankStatus(log.rank, "no record" if log.absent else "exited")
    if wait := log.waits.get(min(log.waits, default=0)):
        call = pending or wait.call
        status = RankStatus(log.rank, "waiting", call=wait.call, site=wait.site, seconds=now - wait.since)
    elif pending:  # as in DDP's backward, which waits where nothing is recorded
        call = pending
        status = RankStatus(log.rank, "queued" if call.group.queues else "waiting", call=call, site=call.site)
        status = status._replace(seconds=now - call.time)
    elif log.calls and not log.exiting:
        call = log.calls[-1]
        return RankStatus(log.rank, "working", call=call, site=call.site, seconds=now - call.time)
    else:
        return RankStatus(log.rank, "exiting" if log.exiting else "starting")
    return status._replace(awaited=tuple(sorted(wait_graph.missing_ranks(history, call))))


def _rate(log: RankLog, step: int | None, now: float, most_calls: int) -> float | None:
    """Steps a second; or calls, if `step` is None. It runs up to now, so it falls while a rank is stuck."""
    done, since = 0, now
    for count, call in zip(range(most_calls), reversed(log.calls), strict=False):
        if not call.time or (step and not call.step):
            break  # the first step includes the start-up
        made = count if step is None else step - call.step
        if made > done and done >= _RATE_STEPS and now - since >= _RATE_SECONDS:
            break
        done, since = made, call.time
    return done / (now - since) if done and now > since else None
