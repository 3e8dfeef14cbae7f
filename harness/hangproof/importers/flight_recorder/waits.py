"""Work out which calls the ranks were waiting in. gloo marks one that timed out just as one that succeeded."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping

from hangproof.judge.dump_waits import needs_every_member
from hangproof.judge.proofs import matching
from hangproof.model.history import Call, History, State, Wait

_PATTERN = 400  # calls in which to look for the number of buckets


def wait_in(history: History, call: Call, timeout: float) -> None:
    # Each dump is of its own moment, so no wait in it is known to be endless: count on another thread.
    history.ranks[call.rank].waits = {0: Wait(call, call.site, timeout, other_threads=1)}


def infer_waits(history: History, timeouts: Mapping[Call, float]) -> list[Call]:
    """Have ranks wait in the calls that are marked as ended, but cannot have succeeded.

    Return the calls that a peer lacks but that were no obstacle, which shows that the peer's dump is older.
    """
    reached = {
        group: min((next_seq.get(rank, 0) for rank in history.present(group)), default=0)
        for group, next_seq in history.next_seq.items()
    }

    def lacks_a_peer(call: Call) -> bool:
        if call.seq < reached.get(call.group, 0) or not call.is_collective:
            return False
        return call.group.backend == "gloo" or needs_every_member(call)  # NCCL buffers a small broadcast

    passed = []
    for log in history.ranks.values():
        calls = list(itertools.dropwhile(lambda call: not lacks_a_peer(call), log.calls))
        if not calls or calls[0].state != State.DONE:
            continue
        first, later = calls[0], calls[_buckets(list(log.calls), calls) :]
        if first.group.backend == "gloo" and (not later or 0 < timeouts[first] <= later[0].time - first.time):
            wait_in(history, first, timeouts[first])
        else:
            passed.append(first)
    for call in passed:  # whatever its rank waits for now, those peers have not shown that they lack it
        history.ranks[call.rank].waits.clear()
        for own in history.ranks[call.rank].calls:
            own.state = State.DONE

    mismatch_at = functools.cache(functools.partial(matching.mismatch_at, history))
    last_calls = [log.calls[-1] for log in history.ranks.values() if log.calls and not log.waits]
    if matching.mismatches(history):
        for call in last_calls:
            if call.is_collective and (mismatch := mismatch_at(call.group, call.seq)) and mismatch.blocks:
                wait_in(history, call, timeouts[call])
    return passed


def _buckets(everything: list[Call], calls: list[Call]) -> int:
    """How many of these last calls were started together: DDP waits only after a backward pass's last bucket."""
    first = calls[0]
    if first.site.stack[-1].function != "_engine_run_backward":
        return 1
    together = sum(1 for _ in itertools.takewhile(lambda call: call.site is first.site, calls))
    sizes = [call.count for call in everything if call.site is first.site]
    sizes = sizes[1:][-_PATTERN:]  # DDP's first backward pass has one bucket, whatever the later ones have
    periods = (n for n in range(1, len(sizes) // 2 + 1) if sizes[n:] == sizes[:-n])
    return min(together, next(periods, together))
