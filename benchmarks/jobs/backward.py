"""Write the CPU time per NCCL all_reduce that autograd's device thread makes, as FSDP's hooks do, to a file."""

import json
import time
from pathlib import Path

import torch
import torch.distributed as dist

CALLS = 100
rounds: list[float] = []


def hook(gradient: torch.Tensor) -> None:
    start = time.thread_time()
    for _ in range(CALLS):
        dist.all_reduce(value)
    rounds.append((time.thread_time() - start) / CALLS * 1e6)


def backward(depth: int) -> None:
    if depth > 1:
        return backward(depth - 1)
    weight.sum().backward()


dist.init_process_group("nccl", device_id=torch.device("cuda", 0))
value, weight = torch.zeros(4, device="cuda"), torch.ones(4, device="cuda", requires_grad=True)
weight.register_hook(hook)
dist.all_reduce(value)
for _ in range(21):
    backward(27)
Path("samples").write_text(json.dumps(rounds[1:]))
dist.destroy_process_group()
