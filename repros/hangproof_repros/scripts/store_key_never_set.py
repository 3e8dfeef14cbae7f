"""The job starts with a cold cache, and hangs with a warm one.

Rank 0 announces the vocabulary only if it had to build it. The others wait for that key regardless.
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
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
    cache = {"vocabulary": 3}
    if rank != 0:
        store.wait(["vocabulary"])  # the bug
    elif FIXED or "vocabulary" not in cache:
        store.set("vocabulary", "ready")
    result = torch.tensor(cache["vocabulary"], device=device)
    dist.all_reduce(result)
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
