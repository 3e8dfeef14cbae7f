"""`trainer.test()` after `trainer.fit()` never gets going, because only rank 0 calls it.

A distributed Trainer tests on all of its ranks, and makes collectives before the first batch. Rank 0
waits in those while the others wait in a barrier.

This recreates the symptom, not the report's own cause: 0.9.0 started the script again for `test`,
so that the other ranks ran `fit` while rank 0 ran `test`.
Report: https://github.com/Lightning-AI/pytorch-lightning/issues/3730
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

    def test_step(self, batch: list[torch.Tensor], index: int) -> None:
        self.log("test_loss", self.training_step(batch), sync_dist=True)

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
    if FIXED or trainer.is_global_zero:
        scores = trainer.test(model, data)  # the bug
        torch.save(scores, f"scores-{trainer.global_rank}.pt")
    trainer.strategy.barrier()
    torch.save(list(model.parameters()), f"weights-{trainer.global_rank}.pt")
