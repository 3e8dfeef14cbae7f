"""Histories built by hand, or by playing a schedule as gloo would."""

from collections import Counter

from hangproof.model.frames import Frame
from hangproof.model.history import Call, CallSite, History, RankLog, State, Wait
from hangproof.model.operations import Group, Operation
from hangproof.runs.sources import SourceStore


def group_of(*members, name="0", backend="gloo"):
    return Group(name, members, 1, backend)


def new_history(world_size):
    return History({rank: RankLog(rank, formed={"gloo"}) for rank in range(world_size)}, SourceStore())


def call(history, rank, op, group, line=1, count=4, peer=-1, dtype="float32", state=State.ACCEPTED):
    index = 0 if op in ("send", "recv") else history.next_seq.get(group, {}).get(rank, 0)
    site = CallSite((Frame("/nowhere/job.py", line, "main"),))
    made = Call(rank, Operation(op, group, dtype, 4, "", peer), index, count, site, state=state)
    history.add(made)
    return made


def enqueue(history, rank, op, group, line=1, peer=-1, time=0.0, **options):
    """A synchronous call on a backend that queues it, with NCCL's default timeout."""
    made, log = call(history, rank, op, group, line, peer=peer, **options), history.ranks[rank]
    made.operation, made.time = made.operation._replace(timeout=600.0), time
    made.number, made.held_at = 2 * len(log.calls), 2 * len(log.calls) + 1
    log.used.add(group.backend)
    return made


def block(history, made, timeout=1800.0, other_threads=0):
    history.ranks[made.rank].waits[0] = Wait(made, made.site, timeout, other_threads)


def leave(history, rank, code=0):
    log = history.ranks[rank]
    log.gone, log.exiting, log.exit_code = True, True, code


class Player:
    """Runs each rank's list of (op, group, peer, line). Every call blocks until its partners have made theirs."""

    def __init__(self, programs):
        self.programs = [list(program) for program in programs]
        self.history = new_history(len(programs))
        self._made = Counter()
        self._waiting = {}

    def movable(self):
        return [rank for rank, log in self.history.ranks.items() if not log.gone and self._is_free(rank)]

    def move(self, rank):
        if rank in self._waiting:
            del self._waiting[rank]
            self.history.ranks[rank].waits.pop(0).call.state = State.DONE
        elif self.programs[rank]:
            op, group, peer, line = self.programs[rank].pop(0)
            ends = {"send": (rank, peer), "recv": (peer, rank)}.get(op)
            nth = self._made[rank, group, ends]
            self._made[rank, group, ends] += 1
            self._made[rank, group, ends, nth, "message" if ends else (op, peer)] = 1
            self._waiting[rank] = (group, ends, nth, "message" if ends else (op, peer))
            block(self.history, call(self.history, rank, op, group, line, peer=peer))
        else:
            leave(self.history, rank)

    def _is_free(self, rank):
        if rank not in self._waiting:
            return True
        group, ends, *_ = key = self._waiting[rank]
        return all(self._made[(partner, *key)] for partner in ends or group.members)
