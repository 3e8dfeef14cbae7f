"""The ranks take turns at a download, and only the first gets one.

Rank 0 still holds the file lock when it enters the barrier. The others need the lock to get there.
"""

import fcntl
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
    with open("download.lock", "w") as lock:
        if rank == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        result = torch.ones(1, device=device)
        dist.all_reduce(result)
        result.item()
        fcntl.flock(lock, fcntl.LOCK_EX)  # the bug
        if FIXED:
            fcntl.flock(lock, fcntl.LOCK_UN)
        dist.barrier()
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
