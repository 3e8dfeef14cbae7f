"""`test` after `fit` in the report's own form, for Lightning 0.9 and 0.10. Run it with plain `python`.

In 0.9.0, `fit` lets the other ranks end, and `test` starts the script again for them. They then run `fit`
while rank 0 runs `test`. The fix is the report's workaround: to spawn the ranks.

Those releases run this mode only on GPUs, so the lines that name devices are stood in for. The test ends
with a barrier: otherwise, on gloo, rank 0 would finish and the others would lose their connection.

Report: https://github.com/Lightning-AI/pytorch-lightning/issues/3730
"""

import os
import sys

import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

FIXED = "--fixed" in sys.argv


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Linear(8, 1)

    def training_step(self, batch, index):
        return {"loss": self.net(batch[0]).square().mean()}

    def test_step(self, batch, index):
        return {"error": self.net(batch[0]).square().mean()}

    def test_epoch_end(self, outputs):
        torch.distributed.barrier()
        return {}

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

    def cuda(self, device=None):
        return self


def without_gpus():
    os.environ["CUDA_VISIBLE_DEVICES"] = "0,1"  # they are only counted
    os.environ.pop("PL_TRAINER_GPUS", None)
    torch.cuda.set_device = lambda device: None
    wrap = DistributedDataParallel.__init__
    DistributedDataParallel.__init__ = lambda self, module, device_ids, **rest: wrap(self, module, **rest)


if __name__ == "__main__":
    without_gpus()
    model, data = Model(), DataLoader(TensorDataset(torch.randn(64, 8)), batch_size=4)
    trainer = pl.Trainer(
        distributed_backend="ddp_cpu" if FIXED else "ddp",
        num_processes=2,
        max_epochs=1,
        checkpoint_callback=False,
        logger=False,
        progress_bar_refresh_rate=0,
    )
    trainer.data_parallel_device_ids = [0, 1]
    trainer.fit(model, data)
    trainer.test(model, data)  # the bug
