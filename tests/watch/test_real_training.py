"""Real training gives the same losses, bit for bit, with and without hangproof."""

import subprocess

import pytest

from support import TWO_RANKS, write_job

START = """
import os, sys, torch, torch.distributed as dist
from torch import nn
rank = int(os.environ["RANK"])
torch.manual_seed(0)
losses = []
class Net(nn.Sequential):
    def forward(self, x):
        return self[1](self[0](x).relu())
def net():
    return Net(nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1)), nn.Linear(16, 1))
def train(model):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(rank)
    for _ in range(8):
        optimizer.zero_grad()
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
"""
END = """
open(f"{sys.argv[1]}-{rank}", "w").write(" ".join(loss.hex() for loss in losses))
dist.barrier()
os._exit(0)  # without hangproof, torch's teardown of DDP can deadlock
"""
JOBS = {
    "Hugging Face Trainer": """
import transformers
class Trainer(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        losses.append((loss := super().training_step(*args, **kwargs)).item())
        return loss
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)
data = [{"input_ids": row, "labels": row} for row in torch.randint(32, (16, 8))]
arguments = transformers.TrainingArguments(
    f"{sys.argv[1]}-checkpoints", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2,
    num_train_epochs=2, eval_strategy="epoch", save_strategy="epoch", logging_steps=2, report_to=[],
)
Trainer(transformers.GPT2LMHeadModel(config), arguments, train_dataset=data, eval_dataset=data).train()
""",
    "Lightning": """
import pytorch_lightning as pl
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = net()
    def training_step(self, batch):
        losses.append((loss := self.net(batch).square().mean()).item())
        return loss
    def validation_step(self, batch):
        self.log("loss", self.net(batch).square().mean(), sync_dist=True)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.01)
data = torch.utils.data.DataLoader(torch.randn(32, 8), batch_size=4)
best = pl.callbacks.ModelCheckpoint(monitor="loss")
pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, callbacks=[best]).fit(Model(), data, data)
""",
    "FSDP2": """
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
model, mesh = net(), dist.device_mesh.init_device_mesh("cpu", (2,))
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
train(model)
""",
    "compiled DDP": """
dist.init_process_group("gloo")
model = torch.compile(nn.parallel.DistributedDataParallel(net()), backend="aot_eager")
train(model)
assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
""",
}


@pytest.mark.parametrize("body", JOBS.values(), ids=JOBS)
def test_losses_are_identical(watch, tmp_path, body):
    script = write_job(tmp_path, body + END, START)
    subprocess.run([*TWO_RANKS, script, "plain"], check=True)
    verdict = watch([*TWO_RANKS, script, "watched"], timeout=250)
    assert (verdict.outcome, verdict.notes) == ("pass", []), verdict.report
    assert verdict.collectives > 8
    for rank in range(2):
        losses = (tmp_path / f"plain-{rank}").read_text().split()
        assert len(set(losses)) == 8
        assert (tmp_path / f"watched-{rank}").read_text().split() == losses
