"""Fill Flight Recorder's buffer from 50 lines, 30 frames deep, and dump it. The last call is another on the culprit.

Usage: dumping.py FOLDER culprit|peer. It is a job of one rank, whose dumps stand for those of any rank.
"""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

# A function for each line, as the layers of a model have.
LAYERS = [
    eval(compile("\n" * n + "lambda x: dist.all_reduce(x)", "/job/model.py", "eval")) for n in range(50)
]


def nested(depth: int, call: int) -> None:
    if depth:
        return nested(depth - 1, call)
    LAYERS[call % len(LAYERS)](torch.ones(1 + call % len(LAYERS), 8))
    return None


folder, role = Path(sys.argv[1]), sys.argv[2]
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
for call in range(3000):
    nested(26, call)
if role == "culprit":
    dist.broadcast(torch.ones(4), 0)
else:
    dist.barrier()
(folder / f"{role}.pickle").write_bytes(c10d._dump_fr_trace())  # type: ignore[attr-defined]
(folder / f"{role}.json").write_bytes(c10d._dump_fr_trace_json())  # type: ignore[attr-defined]
