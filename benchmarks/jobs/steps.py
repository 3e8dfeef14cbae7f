"""Write the milliseconds of each DDP training step to a file. The gradients go in four buckets."""

import itertools
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

dist.init_process_group("gloo")
layers = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
model = nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
optimizer, batch = torch.optim.SGD(model.parameters(), lr=1e-4), torch.randn(640, 512)
samples = []
for _ in itertools.count() if sys.argv[1] == "for ever" else range(110):
    start = time.perf_counter()
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
    samples.append((time.perf_counter() - start) * 1000)
if dist.get_rank() == 0:
    Path("samples").write_text(json.dumps(samples[10:]))
dist.barrier()
dist.destroy_process_group()
