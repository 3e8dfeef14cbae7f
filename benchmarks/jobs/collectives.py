"""Write the calling thread's CPU time per all_reduce, at a depth of 30 frames, to a file."""

import statistics
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

CALLS = 200


def queued(value: torch.Tensor) -> None:
    for work in [dist.all_reduce(value, async_op=True) for _ in range(CALLS)]:
        work.wait()


def blocking(value: torch.Tensor) -> None:
    for _ in range(CALLS):
        dist.all_reduce(value)


def microseconds_per_call(depth: int) -> float:
    if depth > 1:
        return microseconds_per_call(depth - 1)
    value, calls = torch.zeros(4), {"queued": queued, "blocking": blocking}[sys.argv[1]]
    start = time.thread_time()
    calls(value)
    return (time.thread_time() - start) / CALLS * 1e6


dist.init_process_group("gloo")
rounds = [microseconds_per_call(28) for _ in range(21)]
if dist.get_rank() == 0:
    Path("microseconds").write_text(repr(statistics.median(rounds[1:])))
dist.barrier()
dist.destroy_process_group()
