"""Write the calling thread's CPU time per all_reduce, at a depth of 30 frames, to a file."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

CALLS = 100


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
rounds = [microseconds_per_call(27) for _ in range(21)]
if dist.get_rank() == 0:
    Path("samples").write_text(json.dumps(rounds[1:]))
dist.barrier()
dist.destroy_process_group()
