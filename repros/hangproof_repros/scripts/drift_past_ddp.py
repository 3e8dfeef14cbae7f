"""Training ends well, and each rank has trained a model of its own.

DDP's wrapper lacks the model's own methods, so the loss is computed through `model.module`. DDP sees no
forward pass, and so does not average the gradients.
"""

import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

FIXED = "--fixed" in sys.argv


class Autoencoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder, self.decoder = nn.Linear(8, 2), nn.Linear(2, 8)

    def loss(self, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.mse_loss(self.decoder(self.encoder(batch)), batch)

    def forward(self, batch: torch.Tensor) -> torch.Tensor:
        return self.loss(batch)


if __name__ == "__main__":
    backend = os.environ.get("HANGPROOF_BACKEND", "gloo")
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if backend == "nccl" else "cpu")
    if backend == "nccl":
        torch.cuda.set_device(device)
    dist.init_process_group(backend, device_id=device if backend == "nccl" else None)
    rank = dist.get_rank()
    torch.manual_seed(rank)
    model = DistributedDataParallel(Autoencoder().to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for batch in torch.randn(8, 4, 8).to(device):
        optimizer.zero_grad()
        loss = model(batch) if FIXED else model.module.loss(batch)  # the bug
        loss.backward()
        optimizer.step()
    weights: list[object] = [None] * dist.get_world_size()
    dist.all_gather_object(weights, [each.tolist() for each in model.parameters()])
    torch.save({"different models": len(set(map(repr, weights)))}, f"result-{rank}.pt")
    del model  # torch can deadlock if DDP outlives a group whose last call has just ended
    dist.destroy_process_group()
