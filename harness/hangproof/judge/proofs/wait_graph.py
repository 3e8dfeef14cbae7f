"""Who waits for whom, and which waits can never end."""

from __future__ import annotations

from itertools import chain

from hangproof import frameworks
from hangproof.model.frames import user_frames
from hangproof.model.history import Call, History, RankLog, Wait
from hangproof.model.operations import FORMING_OPS, P2P_OPS, UNKNOWN, Group


def needed_ranks(history: History, call: Call) -> set[int]:
    """Ranks that have not made their part of this call, and without which it cannot finish."""
    root = call.operation.peer
    if history.is_aborted(call.group):  # the job deals with its own failures there
        return set()
    if call.op in P2P_OPS:
        receiver = root if call.op == "send" else call.rank
        if call.partner or root == UNKNOWN or (call.group, receiver) in history.untracked_receivers:
            return set()
        peer = history.ranks.get(root)
        is_unknown = peer is None or peer.absent or peer.wrapped or history.ranks[call.rank].wrapped
        return set() if is_unknown else {root}
    if not call.is_collective or (call.count == 0 and call.op not in FORMING_OPS):
        return set()
    missing = history.yet_to_call(call) - {call.rank}
    if root != UNKNOWN and root != call.rank:
        return missing & {root}
    if call.op == "broadcast" and len(missing) < len(call.group.members) - 1:
        return set()  # the root may be done once it has sent to its own branches of the tree
    return missing


def endless_waits(history: History, but_for_threads: bool = False) -> list[Wait]:
    """Open waits that provably never end: each needs a rank that has exited, or that is itself stuck.

    `but_for_threads` adds those that only another thread of a waiting rank could end.
    """
    if not history.is_complete:
        return []
    gone = {rank for rank, log in history.ranks.items() if log.gone}
    needs = {wait: needed_ranks(history, wait.call) for wait in history.open_waits() if wait.is_blocking}
    endless = {wait for wait, ranks in needs.items() if ranks and not _may_be_caught(history, wait, ranks)}
    while True:
        stuck = gone | {
            rank for rank, log in history.ranks.items() if _cannot_act(log, endless, but_for_threads)
        }
        remaining = {wait for wait in endless if _is_held(wait.call, needs[wait], stuck)}
        if remaining == endless:
            break
        endless = remaining
    queued = [Wait(call, call.site, call.operation.timeout) for call in abandoned_calls(history)]
    endless |= {wait for wait in queued if wait.is_blocking and wait.call.rank not in gone}
    return sorted(endless, key=lambda wait: (wait.call.rank, wait.call.number))


def abandoned_calls(history: History) -> list[Call]:
    """Queued calls that hold their device up, and need a rank that has left."""
    oldest = unanswered_p2p(history)
    for group, next_seq in history.next_seq.items():
        for rank in history.present(group) if group.queues else ():
            if has_left(history.ranks[rank], group):
                for seq in range(next_seq.get(rank, 0), max(next_seq.values())):
                    if held := [call for call in history.calls_at(group, seq).values() if call.held_at]:
                        oldest += held
                        break

    def is_abandoned(call: Call) -> bool:
        needed = needed_ranks(history, call)
        left = {rank for rank in needed if has_left(history.ranks[rank], call.group)}
        return bool(call.held_at and needed) and _is_held(call, needed, left)

    return list(filter(is_abandoned, oldest))


def unanswered_p2p(history: History) -> list[Call]:
    """The oldest send or recv without a partner, on each route of a group that queues its calls."""
    return [queue[0] for (group, *_), queue in history.open_p2p.items() if group.queues and queue]


def has_left(log: RankLog, group: Group) -> bool:
    return log.gone or group in log.destroyed


def _cannot_act(log: RankLog, endless: set[Wait], but_for_threads: bool) -> bool:
    """Whether each of the rank's threads that could make a call is in one of these waits."""
    waits = list(log.waits.values())
    if but_for_threads or not waits:
        return not endless.isdisjoint(waits)
    if log.active_threads is not None:
        return endless.issuperset(waits) and log.waits.keys() >= set(log.active_threads)
    return endless.issuperset(waits) and len(waits) > max(wait.other_threads for wait in waits)


def _may_be_caught(history: History, wait: Wait, needed: set[int]) -> bool:
    """Whether the wait will raise for a peer that has finished, and the job may go on from that.

    gloo raises once the peer's sockets are closed, which takes as long as any child of the peer lives.
    """
    call, peers = wait.call, (history.ranks[rank] for rank in needed)
    if call.group.queues or call.op in FORMING_OPS or not any(log.gone and not log.died for log in peers):
        return False
    blocks = (block for frame in user_frames(wait.site.stack) for block in history.sources.blocks(frame))
    return call.thread != 0 or any(block.catches for block in blocks)  # a future keeps its thread's exception


def _is_held(call: Call, needed: set[int], stuck: set[int]) -> bool:
    """Whether the stuck ranks keep this call from finishing."""
    is_broadcast_root = call.op == "broadcast" and call.operation.peer == call.rank
    return needed <= stuck if is_broadcast_root else bool(needed & stuck)


def failed_for_a_peer(history: History, log: RankLog) -> bool:
    """Whether the rank's failure only follows from what another rank did."""
    if log.failure and frameworks.is_symptom(log.failure):
        return True
    wait = log.failed_wait
    if wait is None or wait.call.group.queues:  # NCCL raises the rank's own CUDA errors wherever it waits
        return False
    peers = (history.ranks[rank] for rank in needed_ranks(history, wait.call))
    return any(peer.gone and not _failed_in_the_same_call(peer, wait.call) for peer in peers)


def _failed_in_the_same_call(peer: RankLog, call: Call) -> bool:
    """It did come, and its call was rejected too, as when no rank can open the network interface."""
    theirs = peer.failed_wait and peer.failed_wait.call
    return bool(theirs and call.is_collective and (theirs.group, theirs.seq) == (call.group, call.seq))


def pending_calls(history: History) -> dict[int, Call]:
    """For each rank, the call that it is held up by, or was until that made it fail."""
    pending: dict[int, Call] = {}
    # Every member has made the calls below these.
    starts = {
        group: min((next_seq.get(rank, 0) for rank in history.present(group)), default=0)
        for group, next_seq in history.next_seq.items()
    }
    for rank, log in history.ranks.items():
        failed = has_failed(log) and failed_for_a_peer(history, log)
        if log.gone and not failed:
            continue
        waits = [] if log.gone else [wait for _, wait in sorted(log.waits.items())]
        waited = [wait.call for wait in [*filter(None, [log.failed_wait if failed else None]), *waits]]
        # NCCL, and functional collectives, block somewhere that is not recorded.
        queued = history.unfinished_calls(rank, starts)
        recent = (call for call in queued if call.seq >= starts.get(call.group, 0))
        unmatched = next((call for call in chain(waited, recent) if missing_ranks(history, call)), None)
        if unmatched or waited:
            pending[rank] = _oldest_unmatched(history, unmatched, starts) if unmatched else waited[0]
    return pending


def waits_for_peers(history: History) -> list[Wait]:
    """The open waits whose calls some rank has yet to make."""
    return [wait for wait in history.open_waits() if missing_ranks(history, wait.call)]


def missing_ranks(history: History, call: Call) -> set[int]:
    """Ranks that have not made their part of this call, needed or not."""
    if history.ranks[call.rank].has_aborted(call.group):
        return set()
    return history.yet_to_call(call) if call.is_collective else needed_ranks(history, call)


def has_failed(log: RankLog) -> bool:
    return log.died or (log.failure is not None and log.failure.type != "SystemExit")


def _oldest_unmatched(history: History, call: Call, starts: dict[Group, int]) -> Call:
    if not call.is_collective:
        return call
    return history.calls_at(call.group, starts[call.group]).get(call.rank, call)
