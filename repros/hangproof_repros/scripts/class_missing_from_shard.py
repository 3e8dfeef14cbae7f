"""Validation hangs on some data, and passes on other data.

Recall is reduced class by class, for the classes that a rank has seen. The rare class has one sample for each rank
but rank 1, which so makes one reduction fewer.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

FIXED = "--fixed" in sys.argv
CLASSES = 3

if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    labels = torch.arange(8 * size) // size % 2
    labels[[index for index in range(size) if index != 1]] = 2
    data = TensorDataset(torch.randn(len(labels), 4), labels)
    model = torch.nn.Linear(4, CLASSES).to(device)

    counts = torch.zeros(CLASSES, 2, device=device)  # of right answers, and of samples
    sampler: DistributedSampler[object] = DistributedSampler(data, shuffle=False)
    for features, targets in DataLoader(data, batch_size=4, sampler=sampler):
        for answer, target in zip(
            model(features.to(device)).argmax(1).tolist(), targets.tolist(), strict=True
        ):
            counts[target, 0] += answer == target
            counts[target, 1] += 1
    for label in range(CLASSES):
        if FIXED or counts[label, 1] > 0:
            dist.all_reduce(counts[label])  # the bug
    dist.barrier()
    torch.save({"recall": counts[:, 0] / counts[:, 1]}, f"result-{rank}.pt")
    dist.destroy_process_group()
