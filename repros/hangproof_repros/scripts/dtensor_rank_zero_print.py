"""Printing a sharded tensor on rank 0 hangs the job.

full_tensor() gathers the shards, so it is a collective. The other ranks go on to a barrier.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

FIXED = "--fixed" in sys.argv


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh(device.type, (world_size,))
    weights = distribute_tensor(torch.arange(8.0, device=device), mesh, [Shard(0)])
    result = weights.full_tensor() if FIXED else None
    if rank == 0:
        print(result if FIXED else weights.full_tensor())  # the bug
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
