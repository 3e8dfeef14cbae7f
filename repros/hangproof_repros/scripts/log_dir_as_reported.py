"""Rank-zero `log_dir` in the report's own form, for Lightning 1.3: training stops in the first batch.

`log_dir` broadcasts. Read under `is_global_zero`, it puts rank 0 out of step with the other ranks for good.

Report: https://github.com/Lightning-AI/pytorch-lightning/issues/8394
"""

import os
import sys

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)

    def on_train_start(self):
        log_dir = self.trainer.log_dir if FIXED else None
        if self.trainer.is_global_zero:
            print("logging to", log_dir or self.trainer.log_dir)  # the bug

    def training_step(self, batch, index):
        return self.net(batch[0]).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    data = DataLoader(TensorDataset(torch.randn(64, 8)), batch_size=4)
    trainer = pl.Trainer(
        accelerator="ddp_cpu",
        num_processes=int(os.environ["WORLD_SIZE"]),
        max_epochs=1,
        progress_bar_refresh_rate=0,
    )
    trainer.fit(Model(), data)
