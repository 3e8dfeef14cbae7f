"""The first batch stalls, and `log_dir`, which caused it, is on no rank's stack.

Rank 0's stray `log_dir` broadcasts are paired with the ones that the others make for the batch and
for the BatchNorm buffers, so they return. The ranks then stop, two slots apart, inside DDP.

Report: https://github.com/Lightning-AI/pytorch-lightning/issues/8394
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
        self.net = nn.Sequential(nn.Linear(8, 256), nn.BatchNorm1d(256), nn.Linear(256, 1))

    def on_train_start(self) -> None:
        log_dir = self.trainer.log_dir if FIXED else None
        if self.trainer.is_global_zero:
            print("logging to", log_dir or self.trainer.log_dir)  # the bug

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.square(self.net(batch[0])).mean()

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
