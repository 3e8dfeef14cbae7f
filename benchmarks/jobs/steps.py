"""DDP training steps, with the gradients in four buckets: for ever, or two for each line on the pipe `go-RANK`.

The second argument is the batch size.
"""

import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import nn


def step() -> float:
    start = time.perf_counter()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    return (time.perf_counter() - start) * 1000


dist.init_process_group("gloo")
if dist.get_debug_level() == dist.DebugLevel.DETAIL:
    # DETAIL makes DDP's logger segfault in torch 2.13. The group goes on checking each call.
    dist.set_debug_level(dist.DebugLevel.OFF)
    dist.Logger.set_construction_data_and_log = lambda *_: None  # type: ignore[method-assign]
layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(int(sys.argv[2]), 512)
while not os.path.exists(turns := f"go-{dist.get_rank()}"):
    step()
with open(turns) as go, open(f"done-{dist.get_rank()}", "w") as done:
    for _ in go:
        print(statistics.mean([step() for _ in range(2)]), file=done, flush=True)
dist.barrier()
dist.destroy_process_group()
