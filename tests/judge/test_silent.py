"""Ranks that disagree without hanging, and the correct jobs that look most like them."""

import re
import textwrap
from pathlib import Path

import pytest

from support import ONE_NODE, PRELUDE, assert_names_the_marked_line, by_torchrun, marked_lines, write_job

TRAINING = (
    PRELUDE
    + """\
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset
torch.manual_seed(0)
net = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2))
rows = torch.randn(96, 4)
torch.manual_seed(rank + 1)
batches = torch.randn(8, 6, 4)
def sgd(module):
    return torch.optim.SGD(module.parameters(), lr=0.1)
"""
)
LOOP = """
for batch in batches:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""
DDP_MODEL = "model = DDP(net)\noptimizer = sgd(model)\n"
HYBRID = """
from torch.distributed.fsdp import fully_shard
mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
fully_shard(net[0], mesh=mesh)
model = fully_shard(net, mesh=mesh)
optimizer = sgd(model)
"""
OLD_HYBRID = """
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP, ShardingStrategy
mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
model = FSDP(net, device_mesh=mesh, sharding_strategy=ShardingStrategy.HYBRID_SHARD, device_id=torch.device("cpu"))
optimizer = sgd(model)
"""
CLIPPED_ON_RANK_THREE = """
for batch in batches:
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    for parameter in model.parameters() if rank == 3 else ():
        parameter.grad.mul_(0.5)
    optimizer.step()  # here
"""

# The ranks, the first step, the warning that a run without the flag has, and the job.
DRIFTS = {
    "a method of the module": (2, 1, "that DDP had not reduced", DDP_MODEL + """
def features(module, batch):
    return module[2](module[0](batch))  # here
for batch in batches:
    optimizer.zero_grad()
    loss = features(model.module, batch).sum()
    loss.backward()
    optimizer.step()
    dist.all_reduce(loss.detach())
"""),
    "no_sync throughout": (2, 1, "under no_sync", DDP_MODEL + """
for batch in batches:
    with model.no_sync():
        model(batch).sum().backward()
    optimizer.step()  # here
"""),
    "a skipped backward": (3, 3, "step 3 on ranks 0 and 2 were averaged with those of step 4 on rank 1", DDP_MODEL + """
import contextlib
for step, batch in enumerate(batches):
    for last, half in enumerate(batch.chunk(2)):
        with contextlib.nullcontext() if last else model.no_sync():
            loss = model(half).sum()
            if (rank, step, last) != (1, 2, 1):  # here
                loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""),
    "a skipped step": (2, 4, "were averaged with those of", DDP_MODEL + """
for step, batch in enumerate(batches):
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    if rank == 1 and step == 3:  # here
        continue
    optimizer.step()
"""),
    "unfrozen after wrapping": (2, 4, "trains '0.weight' and '0.bias', which DDP does not know", """
net[0].requires_grad_(False)
model = DDP(net)  # here
optimizer = sgd(model)
for step, batch in enumerate(batches):
    net[0].requires_grad_(step >= 3)
    optimizer.zero_grad()
    model(batch).square().mean().backward()
    optimizer.step()
"""),
    "a head that was replaced": (2, 1, "trains '2.weight' and '2.bias'", """
model = DDP(net, find_unused_parameters=True)  # here
torch.manual_seed(0)
net[2] = nn.Linear(4, 3)
optimizer = sgd(model)
""" + LOOP),
    "a scheduler on one rank": (2, 2, "the learning rate was 0.05 on rank 0 and 0.1 on rank 1", DDP_MODEL + """
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
for batch in batches:
    model(batch).square().mean().backward()
    optimizer.step()  # here
    if rank == 0:
        scheduler.step()
"""),
    "loaded on one rank": (2, 0, None, """
model = DDP(net)  # here
optimizer = sgd(model)
if rank == 0:
    net.load_state_dict({name: value * 2 for name, value in net.state_dict().items()})
""" + LOOP),
    "in the only step": (2, 1, None, DDP_MODEL + """
model(batches[0]).sum().backward()
net[2].bias.grad += rank
optimizer.step()  # here
"""),
    "hybrid sharding": (4, 1, None, HYBRID + CLIPPED_ON_RANK_THREE),
    "the first FSDP's hybrid sharding": (4, 1, None, OLD_HYBRID + CLIPPED_ON_RANK_THREE),
}  # fmt: skip

REPEATS = {
    "a loader with no sampler": ([0, 1], 2, DDP_MODEL + """
def make_loader():
    return DataLoader([{"x": row, "name": str(n)} for n, row in enumerate(rows)], batch_size=8)  # here
for batch in make_loader():
    model(batch["x"]).sum().backward()
    optimizer.step()
"""),
    "each rank's own shuffle": ([0, 1], 2, DDP_MODEL + """
for epoch in range(2):
    for indexes in torch.randperm(96).view(-1, 8):
        model(rows[indexes]).sum().backward()  # here
        optimizer.step()
"""),
    "shards by the local rank": ([0, 2], 3, DDP_MODEL + """
loader = DataLoader(rows, 8, sampler=DistributedSampler(rows, 2, rank % 2))  # here
for batch in loader:
    model(batch).sum().backward()
    optimizer.step()
"""),
    "one seed under FSDP": ([0, 1], 2, """
model = torch.distributed.fsdp.fully_shard(net, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
torch.manual_seed(7)
for _ in range(4):
    model(torch.randn(3, 4)).sum().backward()  # here
"""),
}  # fmt: skip

CORRECT = {
    "a sharded loader, over epochs": (2, DDP_MODEL + """
sampler = DistributedSampler(rows)
for epoch in range(3):
    sampler.set_epoch(epoch)
    for batch in DataLoader(rows, 8, sampler=sampler):
        model(batch).square().mean().backward()
        optimizer.step()
    with torch.no_grad():
        for batch in DataLoader(rows, 8):
            model(batch)
"""),
    "one shuffle, dealt out by hand": (2, DDP_MODEL + """
for epoch in range(3):
    order = torch.randperm(96, generator=torch.Generator().manual_seed(epoch))
    for indexes in order[rank::2].view(-1, 8):
        model(rows[indexes]).square().mean().backward()
        optimizer.step()
"""),
    "shards that the ranks swap": (2, DDP_MODEL + "batches = rows.roll(48 * rank, 0).view(-1, 8, 4)\n" + LOOP),
    "few possible samples": (2, DDP_MODEL + "batches = torch.randint(2, (30, 2, 4)).float()\n" + LOOP),
    "a constant": (2, DDP_MODEL + "batches = torch.ones(8, 6, 4)\n" + LOOP),
    "no_sync, and buffers that differ": (2, """
model = DDP(nn.Sequential(net, nn.BatchNorm1d(2)), broadcast_buffers=False)
optimizer = sgd(model)
for batch in batches:
    with model.no_sync():
        model(batch[:3]).square().mean().backward()
    model(batch[3:]).square().mean().backward()
    optimizer.step()
"""),
    "join, with a scheduler": (2, DDP_MODEL + """
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
for epoch in range(2):
    with model.join():
        for batch in batches[: 3 + 2 * rank]:
            model(batch).square().mean().backward()
            optimizer.step()
    scheduler.step()
"""),
    "torch's local SGD": (2, """
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.optim import PostLocalSGDOptimizer
model = DDP(net)
model.register_comm_hook(hook.PostLocalSGDState(None, dist.new_subgroups(1)[0], 2), hook.post_localSGD_hook)
optimizer = PostLocalSGDOptimizer(sgd(model), PeriodicModelAverager(100, 2))
""" + LOOP),
    "local SGD by hand": (2, DDP_MODEL + """
for step, batch in enumerate(batches):
    with model.no_sync():
        model(batch).square().mean().backward()
    optimizer.step()
    for parameter in model.parameters() if step % 3 == 2 else ():
        dist.all_reduce(parameter.data)
        parameter.data /= world
"""),
    "local SGD with a hook of its own": (2, DDP_MODEL + """
def keep(_, bucket):
    future = torch.futures.Future()
    future.set_result(bucket.buffer())
    return future
model.register_comm_hook(None, keep)
for step, batch in enumerate(batches):
    model(batch).square().mean().backward()
    optimizer.step()
    for parameter in model.parameters() if step == 3 else ():
        dist.all_reduce(parameter.data)
"""),
    "ZeRO": (2, """
from torch.distributed.optim import ZeroRedundancyOptimizer
model = DDP(net)
optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
""" + LOOP),
    "ZeRO by hand": (2, """
model = DDP(net)
optimizer = sgd(net[2 * rank])
for batch in batches[:3]:
    model(batch).square().mean().backward()
    optimizer.step()
    for owner in range(2):
        for parameter in net[2 * owner].parameters():
            dist.broadcast(parameter.data, owner)
"""),
    "two optimizers, a probe on one rank, and a saved state": (2, """
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
model, probe = DDP(net), nn.Linear(4, 1)
optimizers, of_probe = [sgd(net[0]), torch.optim.Adam(net[2].parameters())], sgd(probe)
get_optimizer_state_dict(model, optimizers[1])
for batch in batches:
    model(batch).square().mean().backward()
    for optimizer in optimizers:
        optimizer.step()
    if rank == 0:
        probe(batch).sum().backward()
        of_probe.step()
"""),
    "an expert that DDP ignores": (2, """
DDP._set_params_and_buffers_to_ignore_for_model(net, ["2.weight", "2.bias"])
""" + DDP_MODEL + LOOP),
    "tensor parallelism beside FSDP": (4, """
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
parallelize_module(net, mesh["tensor"], {"0": ColwiseParallel(), "2": RowwiseParallel()})
model = fully_shard(net, mesh=mesh["data"])
optimizer = sgd(model)
batches = rows.view(2, 8, 6, 4)[rank // 2]
""" + LOOP),
    "a pipeline of replicated stages": (4, """
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("stage", "data"))
index = mesh["stage"].get_local_rank()
model = DDP(net[2 * index], process_group=mesh["data"].get_group())
examples = torch.ones(3, 4, requires_grad=bool(index)), torch.ones(3, 4 - 2 * index, requires_grad=True)
stage = PipelineStage(model, index, 2, torch.device("cpu"), *examples, group=mesh["stage"].get_group())
schedule, optimizer = ScheduleGPipe(stage, 2, loss_fn=nn.functional.mse_loss), sgd(model)
for batch in batches:
    optimizer.zero_grad()
    schedule.step(target=torch.zeros(6, 2)) if index else schedule.step(batch)
    optimizer.step()
"""),
    "hybrid sharding": (4, HYBRID + LOOP),
    "the first FSDP's hybrid sharding": (4, OLD_HYBRID + LOOP),
}  # fmt: skip


@pytest.mark.parametrize(("nproc", "step", "warning", "body"), DRIFTS.values(), ids=DRIFTS)
def test_drift(run_job, nproc, step, warning, body):
    verdict = run_job(body, nproc, TRAINING, compare_ranks=True)
    assert (verdict.outcome, verdict.cause) == ("desync", "parameter-drift"), verdict.report
    assert re.match(
        rf"the parameter '\S+' differs .* {f'step {step}' if step else 'first'}\b", verdict.summary
    )
    assert_names_the_marked_line(verdict)
    if warning:
        unflagged = run_job(body, nproc, TRAINING)
        assert unflagged.outcome == "pass" and [warning in note for note in unflagged.notes] == [True]


@pytest.mark.parametrize(("ranks", "nproc", "body"), REPEATS.values(), ids=REPEATS)
def test_repeated_data(run_job, ranks, nproc, body):
    verdict = run_job(body, nproc, TRAINING + "import torch.distributed.fsdp\n", compare_ranks=True)
    assert (verdict.outcome, verdict.cause, verdict.culprit_ranks) == ("desync", "repeated-data", ranks)
    assert_names_the_marked_line(verdict)


@pytest.mark.parametrize(("nproc", "body"), CORRECT.values(), ids=CORRECT)
def test_correct(run_job, nproc, body):
    verdict = run_job(body, nproc, TRAINING, compare_ranks=True)
    assert verdict.outcome == "pass", verdict.report
    [note] = [note for note in verdict.notes if " is slow" not in note]
    assert note.startswith("--compare-ranks compared") and ("nothing" in note) == ("join" in body)


def test_a_large_model_takes_turns(run_job):
    body = """
    model = DDP(nn.Sequential(*(nn.Linear(4, 4) for _ in range(24))))
    optimizer = sgd(model)
    for step, batch in enumerate(batches):
        optimizer.zero_grad()
        model(batch).square().mean().backward()
        model.module[5].bias.grad += rank * (step == 2)
        optimizer.step()
    """
    summary = run_job(body, 2, TRAINING, compare_ranks=True).summary
    assert "'5.bias'" in summary and "after optimizer step 7 (it was equal after step 1," in summary


def test_a_parameter_beside_the_model_is_only_a_warning(run_job):
    body = """
    model, scale = DDP(net), nn.Parameter(torch.ones(2))  # here
    optimizer = torch.optim.SGD([*model.parameters(), scale], lr=0.1)
    for batch in batches:
        (model(batch) * scale).sum().backward()
        optimizer.step()
    """
    verdict = run_job(body, 2, TRAINING, compare_ranks=True)
    assert verdict.outcome == "pass"
    assert re.search(rf"a parameter of shape \[2\].*job.py:{marked_lines('job.py')[0]}\b", verdict.notes[0])


def test_repeated_data_is_a_note_beside_a_hang(run_job):
    body = DDP_MODEL + "batches = rows.view(-1, 8, 4)[: 11 + rank]\n" + LOOP + "dist.barrier()"
    verdict = run_job(body, 2, TRAINING, compare_ranks=True)
    assert verdict.cause == "uneven-steps" and "train on the same batches" in verdict.notes[0]


def test_the_job_is_not_changed_and_no_value_is_stored(run_job):
    body = (
        DDP_MODEL
        + LOOP
        + "open(f'out-{rank}', 'w').write(repr([net[2].bias.tolist(), torch.rand(1).item()]))"
    )
    plain, outputs = run_job(body, 2, TRAINING), Path("out-0").read_text()
    compared = run_job(body, 2, TRAINING, compare_ranks=True)
    assert (compared.collectives, Path("out-0").read_text()) == (plain.collectives, outputs)
    assert "parameters at 8 steps and 8 batches" in compared.notes[-1] and not plain.notes
    stored = "".join(path.read_text() for path in Path(compared.run_dir).rglob("*.definitions"))
    assert '"sums"' in stored and not any(number in stored for number in re.findall(r"\d\.\d{5}", outputs))


LIGHTNING = """\
import torch, pytorch_lightning as pl
from torch.utils.data import DataLoader
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch, index):
        loss = self.net(batch).square().mean()
        self.log("loss", loss, on_step=True, on_epoch=True, sync_dist=SYNCED)  # metric
        return loss
    def validation_step(self, batch):
        pass
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
loader = DataLoader(torch.randn(64, 4, generator=torch.Generator().manual_seed(0)), 4)  # loader
pl.Trainer(
    accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False, enable_checkpointing=False,
    use_distributed_sampler=SHARDED, callbacks=[pl.callbacks.EarlyStopping("loss_epoch")],
).fit(Model(), loader, DataLoader(torch.ones(2, 4)))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("synced", "sharded", "cause", "line"),
    [
        (True, True, None, ""),
        (False, True, "unsynced-metric", "metric"),
        (True, False, "repeated-data", "loader"),
    ],
)
def test_lightning(run_job, synced, sharded, cause, line):
    body = LIGHTNING.replace("SYNCED", str(synced)).replace("SHARDED", str(sharded))
    verdict = run_job(body.replace(f"# {line}", "# here"), prelude="", compare_ranks=True)
    assert verdict.cause == cause, verdict.report
    if cause:
        assert_names_the_marked_line(verdict)
    else:
        assert "16 batches and the metric 'loss_epoch'" in verdict.notes[0]


def test_watch_and_explain(warm_command, warm_python, tmp_path):
    early = "import torch\nloader = torch.utils.data.DataLoader(torch.arange(96.0).view(-1, 4), 4)  # here\n"
    script = write_job(tmp_path, DDP_MODEL + LOOP.replace("batches", "loader"), early + TRAINING)
    watched = warm_command(
        "watch", "--compare-ranks", "--out", "out", "--", *by_torchrun(warm_python, *ONE_NODE), script
    )
    for done in (watched, warm_command("explain", "out")):
        assert done.returncode == 1
        assert re.search(r"DESYNC .* the same batches.*job.py:2 in", done.stdout + done.stderr, re.S)


def test_the_marker(pytester):
    body = textwrap.indent(TRAINING.replace('dist.init_process_group("gloo")', "") + DDP_MODEL, "    ")
    marker = "@pytest.mark.ranks(2, compare_ranks={})\ndef test_{}():\n"
    tests = [marker.format(value, value) + body + textwrap.indent(LOOP, "    ") for value in (True, False, 1)]
    pytester.makepyfile("import pytest\n" + "".join(tests).replace("rank + 1", "0"))
    result = pytester.runpytest()
    result.assert_outcomes(failed=1, passed=1, errors=1)
    result.stdout.fnmatch_lines(
        ["*compare_ranks must be True or False, not 1*", "*train on the same batches*"]
    )
