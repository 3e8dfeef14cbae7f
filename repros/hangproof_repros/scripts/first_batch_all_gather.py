"""The first batch stalls because rank 0 alone gathers the losses.

`self.all_gather` needs a value from every rank, also when only rank 0 wants the result. Rank 0 waits
for those values while the others wait for its gradients.

Report: https://github.com/Lightning-AI/pytorch-lightning/issues/16541
"""

import os
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

try:
    import pytorch_lightning as pl
except ImportError:
    import lightning.pytorch as pl  # type: ignore[no-redef]

FIXED = "--fixed" in sys.argv


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Linear(8, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = torch.square(self.net(batch[0])).mean()
        losses = self.all_gather(loss.detach()) if FIXED else None
        if self.trainer.is_global_zero:
            print("losses", losses if FIXED else self.all_gather(loss.detach()))  # the bug
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    model, data = Model(), DataLoader(TensorDataset(torch.randn(64, 8)), batch_size=4)
    trainer = pl.Trainer(
        accelerator="cuda" if os.environ.get("HANGPROOF_BACKEND") == "nccl" else "cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        max_epochs=1,
        enable_progress_bar=False,
    )
    trainer.fit(model, data)
    torch.save(list(model.parameters()), f"weights-{trainer.global_rank}.pt")
