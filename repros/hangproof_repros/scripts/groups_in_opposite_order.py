"""Two reductions on two groups wait for each other.

Rank 0 reduces on the logging group first, and the others on the training group. Each call needs the
ranks that are blocked in the other.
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
    rank = dist.get_rank()
    training, logging = dist.new_group(), dist.new_group()
    gradient, loss = torch.ones(4, device=device), torch.ones(1, device=device)
    if rank == 0 and not FIXED:
        dist.all_reduce(loss, group=logging)  # the bug
        dist.all_reduce(gradient, group=training)
    else:
        dist.all_reduce(gradient, group=training)
        dist.all_reduce(loss, group=logging)
    dist.barrier()
    torch.save([gradient, loss], f"result-{rank}.pt")
    dist.destroy_process_group()
