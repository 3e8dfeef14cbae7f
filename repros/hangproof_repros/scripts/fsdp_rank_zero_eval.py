"""Rank 0 evaluates an FSDP2 model, and never finishes.

Each rank holds a shard of the weights, so a forward pass gathers them. The other ranks wait in a
barrier instead.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FIXED = "--fixed" in sys.argv


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    model = torch.nn.Linear(8, 8).to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (world_size,)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(16, 8, device=device)).square().mean().backward()
        optimizer.step()
    if FIXED or rank == 0:
        with torch.no_grad():
            result = model(torch.ones(8, device=device))  # the bug
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
