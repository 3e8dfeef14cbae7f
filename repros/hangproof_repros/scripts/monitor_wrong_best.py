"""The unsynced monitor as it was reported: it no longer hangs, but it keeps the wrong checkpoint.

Since 1.2.4, ModelCheckpoint saves only if every rank's own loss improved. The best epoch overall is
passed over, in silence, when a single rank's shard got worse.

Report: https://github.com/Lightning-AI/pytorch-lightning/issues/5865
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
# What each epoch scores on rank 0's validation shard, and on the others'.
LOSSES = [(0.9, 0.9), (0.95, 0.2), (0.97, 0.6)]


class Model(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Linear(8, 1)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.square(self.net(batch[0])).mean()

    def validation_step(self, batch: list[torch.Tensor], index: int) -> None:
        loss = LOSSES[self.current_epoch][min(self.global_rank, 1)]
        self.log("val_loss", loss, sync_dist=FIXED)  # the bug

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    model, data = Model(), DataLoader(TensorDataset(torch.randn(64, 8)), batch_size=4)
    trainer = pl.Trainer(
        accelerator="cuda" if os.environ.get("HANGPROOF_BACKEND") == "nccl" else "cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        max_epochs=len(LOSSES),
        num_sanity_val_steps=0,
        callbacks=[pl.callbacks.ModelCheckpoint("checkpoints", "best", monitor="val_loss")],
        enable_progress_bar=False,
    )
    trainer.fit(model, data, data)
    torch.save(list(model.parameters()), f"weights-{trainer.global_rank}.pt")
