"""Gathering predictions aborts a rank inside gloo, with no line of Python shown. NCCL may hang instead.

Each rank keeps a different number of predictions. all_gather needs the same size from all of them.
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
    kept = torch.arange(8.0 + 4 * (rank == 0), device=device)
    sizes = [len(kept)] * world_size
    if FIXED:
        dist.all_gather_object(sizes, len(kept))
        kept = torch.nn.functional.pad(kept, (0, max(sizes) - len(kept)))
    parts = [torch.empty_like(kept) for _ in sizes]
    dist.all_gather(parts, kept)  # the bug
    result = torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
