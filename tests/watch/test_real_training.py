"""Real training gives the same losses, bit for bit, with and without hangproof."""

import subprocess
from pathlib import Path

import pytest

from recordings import CALLED, RECORD
from support import write_job

# Imports the frameworks once, and has torchrun fork the ranks of each job in turn.
LAUNCH = """
import sys, pytorch_lightning, torch.distributed.fsdp, torch.distributed.run
from transformers import GPT2LMHeadModel, Trainer
for script in sys.argv[2:]:
    options = ["--standalone", "--nproc-per-node=2", "--start-method=fork", "--run-path"]
    torch.distributed.run.main([*options, script, sys.argv[1]])
"""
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
with open(f"{__file__}-{sys.argv[1]}-{rank}", "w") as file:
    file.write(" ".join(loss.hex() for loss in losses))
dist.barrier()
sys.keep = dict(globals())  # without hangproof, freeing a DDP model can deadlock
"""
JOBS = {
    "hugging_face": """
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
    "lightning": """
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
    "fsdp2": """
from torch.distributed.fsdp import fully_shard
dist.init_process_group("gloo")
model, mesh = net(), dist.device_mesh.init_device_mesh("cpu", (2,))
for module in (model[0], model):
    fully_shard(module, mesh=mesh)
train(model)
""",
    "compiled_ddp": """
dist.init_process_group("gloo")
model = torch.compile(nn.parallel.DistributedDataParallel(net()), backend="aot_eager")
train(model)
assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
""",
}


@pytest.mark.slow
def test_losses_are_identical(watch, warm_python, tmp_path):
    scripts = [write_job(tmp_path, body + END, START, f"{name}.py") for name, body in JOBS.items()]
    launch = [*warm_python, write_job(tmp_path, LAUNCH, "", "launch.py")]
    subprocess.run([*launch, "plain", *scripts], check=True)
    verdict = watch([*launch, "watched", *scripts], timeout=250)
    assert (verdict.outcome, verdict.notes) == ("pass", []), verdict.report

    ledgers = Path(verdict.run_dir).glob("ledgers/*.records")
    calls = [
        [kind for _, kind, *_ in RECORD.iter_unpack(path.read_bytes())].count(CALLED) for path in ledgers
    ]
    assert len([count for count in calls if count > 9]) == 2 * len(JOBS)  # one call forms the group
    for script in scripts:
        for rank in range(2):
            losses = Path(f"{script}-plain-{rank}").read_text().split()
            assert len(set(losses)) == 8, script.name
            assert Path(f"{script}-watched-{rank}").read_text().split() == losses, script.name
