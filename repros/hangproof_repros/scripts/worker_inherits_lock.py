"""One rank's DataLoader never yields a batch.

Rank 1 forks its worker while it holds the cache's lock. The worker gets a copy of the locked lock,
which nothing in that process will ever release.
"""

import contextlib
import os
import sys
import threading

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset

FIXED = "--fixed" in sys.argv
CACHE_LOCK = threading.Lock()


class CachedSamples(Dataset[torch.Tensor]):
    def __len__(self) -> int:
        return 8

    def __getitem__(self, index: int) -> torch.Tensor:
        with CACHE_LOCK:  # the bug
            return torch.tensor(float(index))


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank = dist.get_rank()
    loader = DataLoader(CachedSamples(), batch_size=4, num_workers=1, multiprocessing_context="fork")
    with CACHE_LOCK if rank == 1 and not FIXED else contextlib.nullcontext():
        batches = iter(loader)
    for batch in batches:
        result = batch.to(device)
        dist.all_reduce(result)
    dist.barrier()
    torch.save(result, f"result-{rank}.pt")
    dist.destroy_process_group()
