"""One of rank 1's batches has no image, so it skips a module that FSDP2 has sharded.

Each module gathers its weights from all ranks as it runs. Rank 1 answers for the next module in its place.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

FIXED = "--fixed" in sys.argv


class VisionLanguageModel(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.vision = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.head = torch.nn.Linear(8, 8)

    def forward(self, text: torch.Tensor, images: torch.Tensor) -> torch.Tensor:
        hidden = self.embed(text)
        if len(images):
            hidden = hidden + self.vision(images).mean(0)  # the bug
        elif FIXED:
            hidden = hidden + 0 * self.vision(images.new_zeros(1, 8)).mean(0)
        loss: torch.Tensor = self.head(hidden).square().mean()
        return loss


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank, mesh = dist.get_rank(), init_device_mesh(device.type, (dist.get_world_size(),))
    model = VisionLanguageModel().to(device)
    for module in (*model.children(), model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(4):
        images = torch.randn(0 if (rank, step) == (1, 2) else 2, 8, device=device)
        optimizer.zero_grad()
        model(torch.randn(4, 8, device=device), images).backward()
        optimizer.step()
    with torch.no_grad():
        torch.save(model(*torch.ones(2, 1, 8, device=device)), f"result-{rank}.pt")
    dist.destroy_process_group()
