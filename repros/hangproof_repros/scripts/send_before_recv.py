"""Passing a tensor round a ring never starts.

Every rank sends before it receives. A send blocks until its receiver is ready, and none is.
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
    after, before = (rank + 1) % world_size, (rank - 1) % world_size
    outgoing, result = torch.arange(1e6, device=device), torch.zeros(1_000_000, device=device)
    if FIXED and rank % 2:
        dist.recv(result, src=before)
        dist.send(outgoing, dst=after)
    else:
        dist.send(outgoing, dst=after)  # the bug
        dist.recv(result, src=before)
    dist.barrier()
    torch.save(result.max(), f"result-{rank}.pt")
    dist.destroy_process_group()
