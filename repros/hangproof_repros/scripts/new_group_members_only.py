"""Creating a group never returns.

Groups are named by counting, and only rank 0 creates the first. So the ranks give the second two
different names, and wait for each other under both.
"""

import os
import sys

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    if FIXED or rank == 0:
        dist.new_group([0])  # the bug
    everyone = dist.new_group(list(range(world_size)))
    result = torch.ones(1, device=device)
    dist.all_reduce(result, group=everyone)
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
