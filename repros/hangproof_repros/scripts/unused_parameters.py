"""Training stops in the last backward pass.

Rank 1's last batch has no auxiliary labels, so that head gets no gradient there. DDP waits for every
gradient before it reduces, so rank 1 never starts the all_reduce that the others wait in.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

FIXED = "--fixed" in sys.argv


class TwoHeads(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.main, self.auxiliary = torch.nn.Linear(8, 1), torch.nn.Linear(8, 1)

    def forward(self, features: torch.Tensor, has_labels: bool) -> torch.Tensor:
        heads = [self.main, self.auxiliary] if has_labels else [self.main]
        return torch.stack([head(features).square().mean() for head in heads]).sum()


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank = dist.get_rank()
    model = DistributedDataParallel(TwoHeads().to(device), find_unused_parameters=FIXED)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        optimizer.zero_grad()
        loss = model(torch.randn(16, 8, device=device), has_labels=(rank, step) != (1, 3))
        loss.backward()  # the bug
        optimizer.step()
    dist.barrier()
    torch.save(list(model.parameters()), f"result-{rank}.pt")
    dist.destroy_process_group()
