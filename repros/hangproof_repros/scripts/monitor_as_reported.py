"""The unsynced monitor in the report's own form, for Lightning 1.1 and 1.2: training stops at the end of an epoch.

ModelCheckpoint compares each rank's own value of a metric that was logged without `sync_dist`. Only the
ranks whose value improved go on to name a file, which broadcasts.

Report: https://github.com/Lightning-AI/pytorch-lightning/issues/5865
"""

import os
import sys

import pytorch_lightning as pl
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv
# What each epoch scores on rank 0's validation shard, and on the others'.
ERRORS = [(0.9, 0.9), (0.95, 0.2), (0.97, 0.6)]


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)

    def training_step(self, batch, index):
        return self.net(batch[0]).square().mean()

    def validation_step(self, batch, index):
        # Those releases reduce a metric that is named val_loss by themselves.
        error = torch.tensor(ERRORS[self.current_epoch][min(self.global_rank, 1)])
        self.log("val_error", error, sync_dist=FIXED)  # the bug

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    data = DataLoader(TensorDataset(torch.randn(64, 8)), batch_size=4)
    trainer = pl.Trainer(
        accelerator="ddp_cpu",
        num_processes=int(os.environ["WORLD_SIZE"]),
        max_epochs=len(ERRORS),
        num_sanity_val_steps=0,
        callbacks=[pl.callbacks.ModelCheckpoint(dirpath="checkpoints", monitor="val_error")],
        progress_bar_refresh_rate=0,
        logger=False,
    )
    trainer.fit(Model(), data, data)
