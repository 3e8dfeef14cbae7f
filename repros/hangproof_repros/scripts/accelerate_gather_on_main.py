"""Only Accelerate's main process logs the loss, and the helper that averages it gathers from all of them."""

import os
import sys

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


def average(accelerator: Accelerator, value: torch.Tensor) -> float:
    return float(accelerator.gather(value.detach().reshape(1)).mean())


if __name__ == "__main__":
    accelerator = Accelerator(cpu=os.environ.get("HANGPROOF_BACKEND", "gloo") != "nccl")
    model = torch.nn.Linear(8, 1)
    loader = DataLoader(TensorDataset(torch.randn(32, 8)), batch_size=2)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.01), loader
    )
    for (batch,) in loader:
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        if FIXED or accelerator.is_main_process:
            accelerator.print("loss", average(accelerator, loss))  # the bug
    torch.save(accelerator.unwrap_model(model).state_dict(), f"weights-{accelerator.process_index}.pt")
    accelerator.end_training()
