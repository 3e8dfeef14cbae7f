"""`hangproof explain` on generated runs of many ranks, one of which leaves the common path."""

from __future__ import annotations

import random
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks.common import HANGPROOF, compare, measured_alone
from hangproof.ledger import records, ring
from hangproof.ledger.writer import Writer
from hangproof.model.ending import Ending
from hangproof.model.frames import Frame
from hangproof.model.operations import Group, Operation
from hangproof.runs.folder import RunFolder
from hangproof.runs.node import NodeState, ProcessStatus

_CULPRIT = 7
_TENSOR_PARALLEL = 8
_CALLS_IN_A_STEP = 10
_RUNS_AHEAD = 20  # calls that a host queues after the one that its GPU is stuck in
_FRAMEWORK = tuple(Frame("/lib/site-packages/torch/module.py", line, "call", "torch") for line in range(20))

Record = Callable[[Writer, int, int, int], None]  # a ledger, its rank, and the numbers of ranks and of calls


def many_ranks(scratch: Path) -> None:
    proof, stall = Ending("proof"), Ending("stall", 60)
    kinds: dict[str, tuple[int, int, Record, Ending]] = {
        "1,024 ranks of 1,000": (1024, 1000, _blocking, proof),
        "102 ranks of 1,000": (102, 1000, _blocking, proof),
        "1,024 ranks of 100": (1024, 100, _blocking, proof),
        "1,024 ranks of 10,000": (1024, 10_000, _blocking, proof),
        "mesh, an early extra call": (1024, 1000, partial(_on_a_mesh, stalls=False), proof),
        "mesh, a rank stalls": (1024, 1000, partial(_on_a_mesh, stalls=True), stall),
    }
    measured = {}
    for name, kind in kinds.items():
        run = _generate(scratch, *kind)
        try:
            measured[name] = [_explain(run) for _ in range(9)]
        finally:
            shutil.rmtree(run)  # the largest takes 2 GB
    compare("judging", {k: [s for s, _ in v] for k, v in measured.items()}, "s")
    compare("judging", {k: [m for _, m in v] for k, v in measured.items()}, "MB", 0)


def _explain(run: Path) -> tuple[float, float]:
    printed, seconds, megabytes = measured_alone([*HANGPROOF, "explain", str(run)])
    headline = printed.partition("\n")[0]
    if not headline.startswith("HANG") or f"): rank {_CULPRIT} " not in headline:
        raise SystemExit(f"the generated run was misjudged: {headline}")
    return seconds, megabytes


def _generate(scratch: Path, ranks: int, collectives: int, record: Record, ending: Ending) -> Path:
    folder, statuses = RunFolder.create(None, scratch), {}
    for rank in range(ranks):
        stem = str(folder.ledgers / f"rank-{rank}")
        ledger = Writer(stem, {"rank": rank, "world_size": ranks, "pid": rank + 1})
        record(ledger, rank, ranks, collectives)
        statuses[f"rank-{rank}"] = ProcessStatus(ledger.length, signals=())
        ledger.close()
        ring.shrink(stem + records.RECORDS)
    NodeState(statuses, ending).save(folder)
    return folder.path


def _site(ledger: Writer, line: int) -> int:
    return ledger.define(
        "site", stack=(Frame("/job/train.py", line, "main"), *_FRAMEWORK), label="", origin=()
    )


def _operation(ledger: Writer, op: str, group: Group) -> int:
    return ledger.define(
        "operation", **Operation(op, group, "float32", 4, timeout=600 * group.queues)._asdict()
    )


def _blocking(ledger: Writer, rank: int, ranks: int, collectives: int) -> None:
    """The four records of each gloo call, from ten lines in turn. The culprit's last call is another."""
    ledger.define("formed", backends=["gloo"])
    group = Group("0", tuple(range(ranks)), 1, "gloo")
    usual, extra = (_operation(ledger, op, group) for op in ("all_reduce", "broadcast"))
    sites = [_site(ledger, line) for line in range(10, 21)]
    for index in range(collectives):
        is_last = index == collectives - 1
        site, operation = (sites[10], extra) if is_last and rank == _CULPRIT else (sites[index % 10], usual)
        call = ledger.write(records.CALLED, 0, site, operation, index, 4)
        ledger.write(records.ACCEPTED, index=call)
        ledger.write(records.WAITING, index=call, count=1_800_000)
        if not is_last:
            ledger.write(records.RETURNED, index=call)


def _on_a_mesh(ledger: Writer, rank: int, ranks: int, collectives: int, stalls: bool) -> None:
    """NCCL's records of training steps: seven tensor-parallel calls, then three asynchronous data-parallel ones.

    Ranks differ in their ids and record numbers. The culprit either makes an extra call in the fifth step, and
    all the hosts run on to the end; or it stops a little before the end.
    """
    ledger.define("formed", backends=["nccl"])
    row, column = divmod(rank, _TENSOR_PARALLEL)
    first = row * _TENSOR_PARALLEL
    tensor = Group(f"tp{row}", tuple(range(first, first + _TENSOR_PARALLEL)), 1, "nccl")
    data = Group(f"dp{column}", tuple(range(column, ranks, _TENSOR_PARALLEL)), 1, "nccl")
    lines = random.Random(rank).sample(range(_CALLS_IN_A_STEP + 1), _CALLS_IN_A_STEP + 1)
    sites = {line: _site(ledger, 10 + line) for line in lines}
    operations = {group: _operation(ledger, "all_reduce", group) for group in (tensor, data)}
    extra = _operation(ledger, "broadcast", data)
    for _ in range(rank % 64):
        ledger.write(records.FAULT_OVER)  # it changes nothing but the numbers of the later records
    made = {tensor: 0, data: 0}

    def call(line: int, group: Group) -> int:
        operation = extra if line == _CALLS_IN_A_STEP else operations[group]
        number = ledger.write(records.CALLED, 0, sites[line], operation, made[group], 64 << line)
        ledger.write(records.ACCEPTED, index=number)
        made[group] += 1
        return number

    for step in range((collectives - _RUNS_AHEAD * (stalls and rank == _CULPRIT)) // _CALLS_IN_A_STEP):
        ledger.write(records.FORWARD)
        for line in range(7):
            ledger.write(records.HELD, index=call(line, tensor))
        if rank == _CULPRIT and step == 4 and not stalls:
            ledger.write(records.HELD, index=call(_CALLS_IN_A_STEP, data))
        for number in [call(line, data) for line in range(7, _CALLS_IN_A_STEP)]:
            ledger.write(records.HELD, index=number)
        ledger.write(records.STEP, count=step + 1)
