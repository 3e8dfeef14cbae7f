"""Run folders written from a seed: a loop on a small mesh, with whatever may go wrong in a job or in its ledgers."""

import os
import random
from collections import Counter

from hangproof.ledger import records, ring
from hangproof.ledger.writer import Writer
from hangproof.model.ending import Ending
from hangproof.model.frames import Frame
from hangproof.model.operations import STORE_WAIT, Group, Operation
from hangproof.runs.folder import RunFolder
from hangproof.runs.node import NodeState, ProcessStatus

_OPS = ("all_reduce", "all_reduce", "all_reduce", "broadcast", "barrier", "all_gather")
_BUGS = ("none", "extra", "skip", "swap", "size", "line", "stop", "stop", "forward")
_MISHAPS = (
    "caught",
    "handling",
    "rejected",
    "failed",
    "thread",
    "store",
    "epoch",
    "connects",
    "late",
    "raced",
)


def write_run(parent, seed):
    chance = random.Random(seed)
    size, backend = chance.choice((2, 4, 4, 6)), chance.choice(("gloo", "nccl"))
    axes = ("world", "pair", "column") + ("message",) * (chance.random() < 0.2)
    step = [
        (chance.choice(_OPS), chance.choice(axes), 10 + line, chance.choice((4, 8)), chance.random() < 0.3)
        for line in range(chance.randint(1, 5))
    ]
    program = ["forward", *step, "step"] * chance.randint(4, 30)
    bug, culprit, at = chance.choice(_BUGS), chance.randrange(size), chance.randrange(len(program) - 1)
    mishaps = chance.sample(_MISHAPS, chance.choice((0, 0, 1, 3)))
    has_exited, is_damaged = chance.random() < 0.3, chance.random() < 0.25
    folder, statuses = RunFolder.create(None, parent), {}
    for rank in range(size):
        stem = str(folder.ledgers / f"rank-{rank}")
        ledger = Writer(stem, {"rank": rank, "world_size": size, "pid": rank + 1})
        own = _with_bug(program, bug, at) if rank == culprit else program
        own = own if has_exited else own[: len(own) - chance.choice((0, 0, 2, 5))]
        _Rank(ledger, rank, size, backend, chance).play(own, mishaps, has_exited)
        gone = has_exited or (rank == culprit and chance.random() < 0.2)
        statuses[f"rank-{rank}"] = ProcessStatus(ledger.length, gone, 0 if gone else None, signals=())
        ledger.close()
        ring.shrink(stem + records.RECORDS)
        if is_damaged and ledger.length and chance.random() < 0.4:
            _damage(stem + records.RECORDS, chance.randrange(ledger.length), chance)
    ending = (
        Ending("exited") if has_exited else Ending(chance.choice(("proof", "stall", "stall", "timeout")), 60)
    )
    NodeState(statuses, ending).save(folder)
    return folder


def _with_bug(program, bug, at):
    before, (first, second, *after) = program[:at], program[at:]
    op, axis, line, count, is_async = next(x for x in (first, second, program[1]) if isinstance(x, tuple))
    return (
        before
        + {
            "none": [first, second, *after],
            "extra": [(op, axis, 30, count, is_async), first, second, *after],
            "skip": [second, *after],
            "swap": [second, first, *after],
            "size": [(op, axis, line, 99, is_async), second, *after],
            "line": [(op, axis, 30, count, is_async), second, *after],
            "stop": [],
            "forward": ["forward", first, second, *after],
        }[bug]
    )


def _damage(path, place, chance):
    """Change one field of a record: its number, kind, thread, site, detail, index or count."""
    with open(path, "r+b") as file:
        value = bytes([chance.choice((0, 1, 2, 3, 4, 5, 23, chance.randrange(256)))])
        os.pwrite(
            file.fileno(),
            value,
            place * records.RECORD.size + chance.choice((0, 8, 8, 10, 12, 16, 20, 20, 28)),
        )


class _Rank:
    def __init__(self, ledger, rank, size, backend, chance):
        self.ledger, self.rank, self.backend, self.chance = ledger, rank, backend, chance
        pair, column = (rank - rank % 2, rank - rank % 2 + 1), tuple(range(rank % 2, size, 2))
        members = {"world": tuple(range(size)), "pair": pair, "column": column, "message": pair}
        self.groups = {axis: Group(f"{axis}{ranks[0]}", ranks, 1, backend) for axis, ranks in members.items()}
        self.ids, self.made, self.unwaited, self.latest = {}, Counter(), [], []
        ledger.define("formed", backends=[backend])
        for line in chance.sample(range(10, 15), 3):  # so that ids differ from rank to rank
            self.site(line)
        stack = (Frame("/job/train.py", 40, "main"),)
        self.error = ledger.define("exception", type="ValueError", message="", stack=stack, origin=())

    def play(self, program, mishaps, has_exited):
        for place, item in enumerate(program):
            if mishaps and self.chance.random() < 0.04:
                self.suffer(self.chance.choice(mishaps))
            if item == "forward":
                self.ledger.write(records.FORWARD)
            elif item == "step":
                while self.unwaited:
                    self.wait(self.unwaited.pop())
                self.ledger.write(records.STEP, count=place)
            else:
                *arguments, is_async = item
                self.ledger.write(records.ACCEPTED, index=(number := self.call(*arguments)))
                if is_async:
                    self.unwaited.append(number)
                else:
                    self.wait(number, returns=has_exited or place < len(program) - 2, op=item[0])
        if has_exited:
            self.ledger.write(records.EXITING)

    def suffer(self, mishap):
        write = self.ledger.write
        if mishap in ("caught", "handling"):
            write(records.CAUGHT if mishap == "caught" else records.HANDLING, detail=self.error)
        elif mishap == "rejected":
            write(records.REJECTED, index=self.call("all_reduce", "world", 31, 4))
            self.made["world"] -= 1
        elif mishap == "raced":
            self.made["world"] += 1
        elif mishap == "store":
            number = write(records.CALLED, 0, self.site(32), self.operation(STORE_WAIT, "world"), 0, 0)
            write(records.RETURNED, index=number)
        elif mishap == "epoch":
            write(records.EPOCH, count=self.ledger.length)
            write(records.LOADER)
        elif self.latest:
            number = self.chance.choice(self.latest[-self.chance.choice((1, 20)) :])
            write(records.WAITING, int(mishap == "thread"), self.site(33), 0, number, 1_800_000)
            ends = {"failed": records.WAIT_FAILED, "connects": records.ACCEPTED, "late": records.DROPPED}
            if mishap in ends:
                write(ends[mishap], index=number)

    def call(self, op, axis, line, count):
        if axis == "message":
            operation, seq = self.operation(("send", "recv")[self.rank % 2], axis, self.rank ^ 1), 0
        else:
            root = self.groups[axis].members[0] if op == "broadcast" else -1
            operation, seq = self.operation(op, axis, root), self.made[axis]
            self.made[axis] += 1
        self.latest.append(self.ledger.write(records.CALLED, 0, self.site(line), operation, seq, count))
        return self.latest[-1]

    def wait(self, number, returns=True, op=""):
        if self.backend == "nccl" and op != "barrier":
            self.ledger.write(records.HELD, index=number)
            return
        self.ledger.write(records.WAITING, index=number, count=1_800_000)
        if returns:
            self.ledger.write(records.RETURNED, index=number)

    def site(self, line):
        if line not in self.ids:
            stack = (Frame("/job/train.py", line, "main"),)
            self.ids[line] = self.ledger.define("site", stack=stack, label="", origin=())
        return self.ids[line]

    def operation(self, op, axis, peer=-1):
        if (op, axis) not in self.ids:
            operation = Operation(
                op, self.groups[axis], "float32", 4, "", peer, 600.0 * (self.backend == "nccl")
            )
            self.ids[op, axis] = self.ledger.define("operation", **operation._asdict())
        return self.ids[op, axis]
