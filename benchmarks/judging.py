"""`hangproof explain` on a generated run of many ranks, one of which makes an extra call near the end."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

from benchmarks.common import HANGPROOF, compare
from hangproof.ledger import records, ring
from hangproof.ledger.writer import Writer
from hangproof.model.ending import Ending
from hangproof.model.frames import Frame
from hangproof.model.operations import Group, Operation
from hangproof.runs.folder import RunFolder
from hangproof.runs.node import NodeState, ProcessStatus

_CULPRIT = 7
# A small process in between: a child's peak memory starts from its parent's, and we have imported torch.
_MEASURING = """
import resource, subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[1:])
print(time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""
_FRAMEWORK = tuple(Frame("/lib/site-packages/torch/module.py", line, "call", "torch") for line in range(20))


def many_ranks(scratch: Path) -> None:
    sizes = {
        "102 ranks of 1,000": (102, 1000),
        "1,024 ranks of 100": (1024, 100),
        "1,024 ranks of 1,000": (1024, 1000),
    }
    runs = {name: _generate(scratch, *size) for name, size in sizes.items()}
    measured = {name: [_explain(run) for _ in range(3)] for name, run in runs.items()}
    compare("judging (target: 5 s, and linear)", {k: [s for s, _ in v] for k, v in measured.items()}, "s")
    compare(
        "judging (target: 1,000 MB, and linear)", {k: [m for _, m in v] for k, v in measured.items()}, "MB", 0
    )


def _explain(run: Path) -> tuple[float, float]:
    argv = [sys.executable, "-c", _MEASURING, *HANGPROOF, "explain", str(run)]
    headline, *_, figures = subprocess.run(
        argv, capture_output=True, text=True, check=True
    ).stdout.splitlines()
    if not headline.startswith(f"HANG (certain): rank {_CULPRIT} "):
        raise SystemExit(f"the generated run was misjudged: {headline}")
    seconds, kilobytes = map(float, figures.split())
    return seconds, kilobytes / 1000


def _generate(scratch: Path, ranks: int, collectives: int) -> Path:
    folder, statuses = RunFolder.create(None, scratch), {}
    group = Group("0", tuple(range(ranks)), 1, "gloo")
    for rank in range(ranks):
        stem = str(folder.ledgers / f"rank-{rank}")
        ledger = Writer(stem, {"rank": rank, "world_size": ranks, "pid": rank + 1})
        _record(ledger, group, collectives, rank == _CULPRIT)
        statuses[f"rank-{rank}"] = ProcessStatus(ledger.length, signals=())
        ledger.close()
        ring.shrink(stem + records.RECORDS)
    NodeState(statuses, Ending("proof")).save(folder)
    return folder.path


def _record(ledger: Writer, group: Group, collectives: int, is_culprit: bool) -> None:
    """The four records of each blocking call, from ten lines in turn."""
    ledger.define("formed", backends=["gloo"])
    usual, extra = (
        ledger.define("operation", **Operation(op, group, "float32", 4)._asdict())
        for op in ("all_reduce", "broadcast")
    )
    sites = [
        ledger.define("site", stack=(Frame("/job/train.py", line, "main"), *_FRAMEWORK), label="", origin=())
        for line in range(10, 21)
    ]
    for index in range(collectives):
        is_last = index == collectives - 1
        site, operation = (sites[10], extra) if is_last and is_culprit else (sites[index % 10], usual)
        call = ledger.write(records.CALLED, 0, site, operation, index, 4)
        ledger.write(records.ACCEPTED, index=call)
        ledger.write(records.WAITING, index=call, count=1_800_000)
        if not is_last:
            ledger.write(records.RETURNED, index=call)
