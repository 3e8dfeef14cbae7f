"""init_process_group never returns.

Each rank makes up its own name for the rendezvous file, so each waits alone for the others.
"""

import os
import sys

import torch
import torch.distributed as dist

FIXED = "--fixed" in sys.argv


if __name__ == "__main__":
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    name = os.environ["MASTER_PORT"] if FIXED else os.getpid()
    url = f"file://{os.getcwd()}/rendezvous-{name}"
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    gpu = device if backend == "nccl" else None
    dist.init_process_group(backend, url, rank=rank, world_size=world_size, device_id=gpu)  # the bug
    result = torch.ones(1, device=device)
    dist.all_reduce(result)
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
