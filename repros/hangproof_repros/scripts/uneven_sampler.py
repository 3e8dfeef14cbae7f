"""Training never exits, and the last checkpoint is missing.

Each rank shuffles the whole data set in its own way and drops a speaker's repeats within a batch, so
the ranks get slightly different numbers of batches. The first to run out leaves the loop, and rank 0
waits for its gradients in the last epoch, before it can save.

The report's shuffles were unseeded; these are seeded by rank, so that every run is the same. The
final barrier is ours: without it gloo ends with "Connection closed by peer" where NCCL hangs.
Report: https://github.com/clovaai/voxceleb_trainer/issues/93
"""

import os
import random
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FIXED = "--fixed" in sys.argv
EPOCHS, UTTERANCES, SPEAKERS, BATCH = 3, 200, 8, 4


def sample_batches(seed: int) -> list[list[int]]:
    batches: list[list[int]] = [[]]
    for utterance in random.Random(seed).sample(range(UTTERANCES), UTTERANCES):
        if all(utterance % SPEAKERS != other % SPEAKERS for other in batches[-1]):
            batches[-1].append(utterance)
        if len(batches[-1]) == BATCH:
            batches.append([])
    return batches[:-1]


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    features = torch.randn(UTTERANCES, 8, generator=torch.Generator().manual_seed(0)).to(device)
    model = DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for epoch in range(EPOCHS):
        if FIXED:  # one shuffle for all, dealt out in equal shards
            batches = sample_batches(seed=epoch)
            batches = batches[rank : len(batches) - len(batches) % world_size : world_size]
        else:
            batches = sample_batches(seed=50 * (rank + 1) + epoch)
        for batch in batches:
            optimizer.zero_grad()
            model(features[batch]).square().mean().backward()  # the bug
            optimizer.step()
        if rank == 0:
            torch.save(model.module.state_dict(), f"epoch-{epoch}.pt")
    dist.barrier()
    torch.save(list(model.parameters()), f"weights-{rank}.pt")
    dist.destroy_process_group()
