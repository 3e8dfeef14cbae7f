"""Saving a distributed checkpoint on rank 0 never returns.

torch.distributed.checkpoint gathers a plan from every rank before it writes. Unlike torch.save, it
cannot go under `if rank == 0`.
"""

import os
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

FIXED = "--fixed" in sys.argv


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank = dist.get_rank()
    if FIXED or rank == 0:
        dcp.save({"weights": torch.arange(8.0, device=device)}, checkpoint_id="checkpoint")  # the bug
    dist.barrier()
    result = {"weights": torch.zeros(8, device=device)}
    dcp.load(result, checkpoint_id="checkpoint")
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
