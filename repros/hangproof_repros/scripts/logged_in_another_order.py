"""Testing ends with status 0, and two classes' scores are averaged together.

Each rank logs the classes in the order in which it met them. sync_dist pairs values by that order, not
by their names.
"""

import os
import sys

import torch
from torch.utils.data import DataLoader, TensorDataset

try:
    import pytorch_lightning as pl
except ImportError:
    import lightning.pytorch as pl  # type: ignore[no-redef]

FIXED = "--fixed" in sys.argv


class Model(pl.LightningModule):
    def test_step(self, batch: list[torch.Tensor], index: int) -> None:
        met = [("day", 10.0), ("night", 0.0)]
        self.brightness = dict(met if self.global_rank == 0 else reversed(met))

    def on_test_epoch_end(self) -> None:
        for name in sorted(self.brightness) if FIXED else self.brightness:
            self.log(name, self.brightness[name], sync_dist=True)  # the bug


if __name__ == "__main__":
    trainer = pl.Trainer(
        accelerator="cuda" if os.environ.get("HANGPROOF_BACKEND") == "nccl" else "cpu",
        devices=int(os.environ["WORLD_SIZE"]),
        strategy="ddp",
        enable_progress_bar=False,
    )
    scores = trainer.test(Model(), DataLoader(TensorDataset(torch.randn(8, 1))), verbose=False)
    torch.save(dict(scores[0]), f"result-{trainer.global_rank}.pt")
