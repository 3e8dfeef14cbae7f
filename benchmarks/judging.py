"""`hangproof explain` on a generated run of many ranks, one of which makes an extra call near the end."""

from __future__ import annotations

import json
import os
import subprocess
import time
from pathlib import Path

from benchmarks.common import HANGPROOF, compare
from hangproof.ledger import archive, records
from hangproof.ledger.folder import RunFolder
from hangproof.ledger.node import Fate, NodeState
from hangproof.ledger.writer import Writer
from hangproof.model.diagnosis import Ending
from hangproof.model.frames import Frame
from hangproof.model.operations import Group, Operation

_CULPRIT = 7
_FRAMEWORK = tuple(Frame("/lib/site-packages/torch/module.py", line, "call", "torch") for line in range(20))


def many_ranks(scratch: Path) -> None:
    sizes = {
        "102 ranks of 1,000": (102, 1000),
        "1,024 ranks of 100": (1024, 100),
        "1,024 ranks of 1,000": (1024, 1000),
    }
    runs = {name: _generate(scratch, *size) for name, size in sizes.items()}
    measured = {name: [_explain(run, scratch) for _ in range(3)] for name, run in runs.items()}
    compare("judging (target: 5 s, and linear)", {k: [s for s, _ in v] for k, v in measured.items()}, "s")
    compare(
        "judging (target: 1,000 MB, and linear)", {k: [m for _, m in v] for k, v in measured.items()}, "MB", 0
    )


def _explain(run: Path, scratch: Path) -> tuple[float, float]:
    start = time.monotonic()
    argv = [*HANGPROOF, "explain", "--out", str(scratch / "out"), str(run)]
    with subprocess.Popen(argv, stdout=subprocess.DEVNULL) as judge:
        usage = os.wait4(judge.pid, 0)[2]
    seconds = time.monotonic() - start
    report = json.loads((scratch / "out/report.json").read_text())
    if (report["outcome"], report["culprit_ranks"]) != ("hang", [_CULPRIT]):
        raise SystemExit(f"the generated run was misjudged:\n{report['report']}")
    return seconds, usage.ru_maxrss / 1000


def _generate(scratch: Path, ranks: int, collectives: int) -> Path:
    folder, fates = RunFolder.create(None, scratch), {}
    group = Group("0", tuple(range(ranks)), 1, "gloo")
    for rank in range(ranks):
        stem = str(folder.ledgers / f"rank-{rank}")
        ledger = Writer(stem, {"rank": rank, "world_size": ranks, "pid": rank + 1})
        _record(ledger, group, collectives, rank == _CULPRIT)
        fates[f"rank-{rank}"] = Fate(ledger.length, signals=())
        ledger.close()
        archive.shrink(stem)
    NodeState(fates, Ending("proof")).save(folder)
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
