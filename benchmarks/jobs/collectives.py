"""For each line on the pipe `go-RANK`, give the calling thread's CPU time per all_reduce, at a depth of 30 frames."""

import sys
import time
from typing import Any

import torch
import torch.distributed as dist

CALLS = 200


def microseconds_per_call(depth: int) -> float:
    if depth > 1:
        return microseconds_per_call(depth - 1)
    value = torch.zeros(4)
    start = time.thread_time()
    for _ in range(CALLS):
        dist.all_reduce(value)
    return (time.thread_time() - start) / CALLS * 1e6


def pass_on(keys: Any, *args: Any) -> Any:
    return redispatch(keys & below, *args)


if sys.argv[1:] == ["an empty kernel"]:  # what any recorder in Python pays to see DDP's calls
    redispatch = torch.ops.c10d.allreduce_.default._handle.redispatch_boxed
    below = torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.BackendSelect)
    library = torch.library.Library("c10d", "IMPL")
    library.impl("allreduce_", pass_on, "BackendSelect", with_keyset=True)

dist.init_process_group("gloo")
with open(f"go-{dist.get_rank()}") as go, open(f"done-{dist.get_rank()}", "w") as done:
    for _ in go:
        rounds = [microseconds_per_call(27) for _ in range(2)]  # the first fills the processor's caches
        print(rounds[-1], file=done, flush=True)
dist.barrier()
dist.destroy_process_group()
