"""The job is stuck while saving a checkpoint, because only rank 0 saves it.

Since 2.1.0, `save_checkpoint` ends with a barrier. Rank 0 writes the file and waits there, while the
others have gone on to the next epoch.

This recreates the symptom, not the report's own cause, which was never established.
Report: https://github.com/Lightning-AI/pytorch-lightning/issues/6495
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
        return torch.square(self.net(batch[0])).mean()

    def on_train_epoch_end(self) -> None:
        if FIXED or self.trainer.is_global_zero:
            self.trainer.save_checkpoint("checkpoints/last.ckpt")  # the bug

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01)


if __name__ == "__main__":
    model, data = Model(), DataLoader(TensorDataset(torch.randn(64, 8)), batch_size=4)
    trainer = pl.Trainer(
        accelerator="cuda" if os.environ.get("HANGPROOF_BACKEND") == "nccl" else "cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        max_epochs=3,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, data)
    torch.save(list(model.parameters()), f"weights-{trainer.global_rank}.pt")
