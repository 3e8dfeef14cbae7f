"""The silent half of `uneven_sampler`: two GPUs take as long for an epoch as one did.

Each rank shuffles the whole data set in its own way. Here they get equally many batches, so nothing
hangs, and every rank works through all the data.
Report: https://github.com/clovaai/voxceleb_trainer/issues/93
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, RandomSampler, TensorDataset

FIXED = "--fixed" in sys.argv
UTTERANCES, BATCH = 128, 4

if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank = dist.get_rank()
    data = TensorDataset(torch.randn(UTTERANCES, 8, generator=torch.Generator().manual_seed(0)))
    shuffled = RandomSampler(data, generator=torch.Generator().manual_seed(rank))
    loader = DataLoader(data, BATCH, sampler=DistributedSampler(data) if FIXED else shuffled)  # the bug
    model = DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    seen = torch.zeros(1, device=device)
    for (features,) in loader:
        optimizer.zero_grad()
        model(features.to(device)).square().mean().backward()
        optimizer.step()
        seen += len(features)
    dist.all_reduce(seen)
    torch.save({"utterances in an epoch": int(seen)}, f"result-{rank}.pt")
    del model  # torch can deadlock if DDP outlives a group whose last call has just ended
    dist.destroy_process_group()
