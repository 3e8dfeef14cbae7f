"""The job ends with status 0, and its totals are wrong.

Rank 0 reduces the count first and the others reduce the loss first. Collectives are paired by their
order, and these two have one shape, so nothing objects.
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
    loss, count = torch.tensor(0.25, device=device), torch.tensor(64.0, device=device)
    if rank == 0 and not FIXED:
        dist.all_reduce(count)  # the bug
        dist.all_reduce(loss)
    else:
        dist.all_reduce(loss)
        dist.all_reduce(count)
    dist.barrier()
    torch.save({"loss": loss.item(), "count": count.item()}, f"result-{rank}.pt")
    dist.destroy_process_group()
