"""Other forms of the families that the catalogue shows once. The line that ends in `# here` comes first."""

import sys
from pathlib import Path

import pytest

from recordings import first_proof
from support import PRELUDE, assert_names_the_marked_line

FSDP = """
from torch.distributed.fsdp import fully_shard
class Net(nn.ModuleList):
    def forward(self, x, layers):
        for layer in layers:
            x = self[layer](x)  # here
        return x
model = Net(nn.Linear(4, 4) for _ in range(3))
for module in (*model, model):
    fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
"""
ORDER = "names = 'abc' if rank else 'cab'\n"
IDLE_THREAD = (
    "import queue, threading\nthreading.Thread(target=lambda: queue.Queue().get(), daemon=True).start()\n"
)

BROKEN = {
    "a dict's items": ("reordered-collectives", [0, 1], ORDER + """
for name, value in {name: x.clone() for name in names}.items():
    dist.all_reduce(value)  # here
"""),
    "a dict's values, in a method": ("reordered-collectives", [0, 1], ORDER + """
class Meter:
    def sync(self):
        for value in self.sums.values():
            dist.all_reduce(value)  # here
meter = Meter()
meter.sums = {name: x.clone() for name in names}
meter.sync()
"""),
    "a comprehension and a helper": ("reordered-collectives", [0, 1], ORDER + """
def total(value):
    dist.all_reduce(value)  # here
    return value
totals = {name: total(x.clone()) for name in names}
"""),
    "two branches and a helper": ("reordered-collectives", [0, 1], """
def total(value):
    dist.all_reduce(value)
loss, count = x.clone(), x.clone()
if rank:
    total(loss)
    total(count)
else:
    total(count)  # here
    total(loss)
"""),
    "FSDP layers of one size": ("reordered-collectives", [0, 1], FSDP + "model(x, [rank]).sum().backward()\n"),
    "an FSDP layer that is dropped": ("skipped-collective", [1], FSDP + """
for step in range(4):
    model(x, [0, 2] if (rank, step) == (1, 2) else [0, 1, 2]).sum().backward()
    optimizer.step()
dist.barrier()
"""),
    "out of memory, logged and skipped": ("hidden-exception", [1], """
import logging
model = DDP(nn.Linear(4, 1))
for step in range(5):
    try:
        loss = model(x).sum()
        if (rank, step) == (1, 2):
            raise torch.OutOfMemoryError("no room")  # here
    except RuntimeError:
        logging.getLogger("train").warning("skipping")
        continue
    loss.backward()
dist.barrier()
"""),
    "a retry that repeats a reduction": ("hidden-exception", [1], """
def read(step, attempt):
    if (rank, step, attempt) == (1, 2, 0):
        raise OSError("stale file handle")  # here
for step in range(3):
    for attempt in range(3):
        try:
            dist.all_reduce(x)
            read(step, attempt)
            break
        except OSError:
            pass
dist.barrier()
"""),
    "a decorator that retries a whole step": ("hidden-exception", [0], """
import logging
def retried(function):
    def wrapper(*args):
        while True:
            try:
                return function(*args)
            except TimeoutError:
                logging.warning("again")
    return wrapper
failures = [0] * (rank == 0)
@retried
def upload(step):
    dist.broadcast(x, src=0)
    if step == 1 and failures:
        raise TimeoutError(failures.pop())  # here
for step in range(3):
    upload(step)
    dist.all_reduce(x)
"""),
    "a retry until a flag is set": ("hidden-exception", [1], """
names = ["missing"] * rank + ["/dev/null"]
done = False
while not done:
    try:
        dist.barrier()
        open(names.pop(0)).close()  # here
        done = True
    except FileNotFoundError:
        print("retrying")
dist.all_reduce(x)
"""),
    "a harmless exception in a loop that is too short": ("uneven-steps", [1], """
for step in range(4 - rank):
    try:
        dist.all_reduce(x)  # here
        assert rank
    except AssertionError:
        pass
dist.barrier()
"""),
    "every error printed, and status 0": ("hidden-exception", [1], """
import traceback
try:
    for step in range(4):
        assert (rank, step) != (1, 2)  # here
        dist.all_reduce(x)
except Exception:
    traceback.print_exc()
"""),
    "a finally that joins a thread": ("hidden-exception", [1], """
import threading
done = threading.Event()
thread = threading.Thread(target=done.wait)
thread.start()
try:
    assert rank == 0  # here
    dist.all_reduce(x)
    done.set()
finally:
    thread.join()
"""),
    "a producer that died": ("hidden-exception", [1], """
import queue, threading
batches = queue.Queue()
def produce():
    for step in range(4):
        assert (rank, step) != (1, 2)  # here
        batches.put(x)
threading.Thread(target=produce).start()
for step in range(4):
    dist.all_reduce(batches.get())
"""),
    "a wait inside an except, which is not to blame": ("stalled-rank", [1], """
import threading
try:
    {}["cached"]
except KeyError:
    while rank: threading.Event().wait(0.2)  # here
dist.barrier()
"""),
    "a stuck main thread beside an idle one": ("stalled-rank", [1], IDLE_THREAD + """
if rank:
    queue.Queue().get()  # here
dist.barrier()
"""),
}  # fmt: skip
CORRECT = {
    "an exchange through zeros": """
mine, theirs = torch.ones(1), torch.zeros(1)
if rank:
    dist.all_reduce(mine)
    dist.all_reduce(theirs)
else:
    dist.all_reduce(theirs)
    dist.all_reduce(mine)
""",
    "files in an order of each rank's own": ORDER + """
model, losses = DDP(nn.Linear(4, 1)), {}
for name in names:
    loss = model(x).sum()
    loss.backward()
    dist.all_reduce(loss := loss.detach())
    losses[name] = loss
""",
    "keys of each rank's own": """
parts = {f"{rank}-{part}": x.clone() for part in range(3)}
for name in parts:
    dist.all_reduce(parts[name])
""",
    "reading a loop's key keeps no tensor alive": """
import weakref
def sync(sums):
    big = torch.ones(4)
    alive = weakref.ref(big)
    for name in sums:
        dist.all_reduce(sums[name])
    del big
    assert alive() is None
sync({"a": x})
""",
    "reading a loop's key leaves locals() alone": """
def sync(sums):
    settings = locals()
    for name in sums:
        dist.all_reduce(sums[name])
    assert list(settings) == ["sums"]
sync({"a": x})
""",
}  # fmt: skip


@pytest.mark.parametrize(("cause", "culprits", "body"), BROKEN.values(), ids=BROKEN)
def test_a_bug(judge_job, cause, culprits, body):
    verdict = judge_job(body, stall=2 if "thread" in body else 60)
    assert (verdict.cause, verdict.culprit_ranks) == (cause, culprits), verdict.report
    assert_names_the_marked_line(verdict)


@pytest.mark.parametrize("body", CORRECT.values(), ids=CORRECT)
def test_a_correct_job(run_job, body):
    verdict = run_job(body)
    assert verdict.outcome == "pass", verdict.report


@pytest.mark.parametrize("body", CORRECT.values(), ids=CORRECT)
@pytest.mark.replay
def test_every_prefix(replay_job, body):
    verdict = replay_job(body)
    assert verdict.outcome == "pass", verdict.report
    assert first_proof(Path(verdict.run_dir)) is None


def test_a_rank_that_skips_in_a_sub_group_is_not_outvoted_by_ranks_outside_it(judge_job):
    body = """
    pair = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank // 2]
    for step in range(3):
        if (rank, step) != (2, 1):
            dist.all_reduce(x, group=pair)
        dist.barrier()
    """
    verdict = judge_job(body, 4)
    assert (verdict.cause, verdict.culprit_ranks) == ("skipped-collective", [2]), verdict.report


@pytest.mark.parametrize("paths", ["1", "0"])
def test_an_exception_that_is_swallowed_in_silence(run_job, paths):
    body = """
    for step in range(4):
        try:
            assert (rank, step) != (1, 2)
            dist.all_reduce(x)
        except AssertionError:
            pass
    dist.barrier()
    """
    verdict = run_job(body, env={"HANGPROOF_PATHS": paths})
    seen = paths == "1" or hasattr(sys, "monitoring")
    assert (verdict.culprit_ranks, verdict.sites[0].line) == ([1], 12 if seen else 13)
    assert seen or "the `try` on line 11 swallows an exception" in verdict.report


def test_a_spawned_dataloader_worker_shows_its_line(judge_job):
    body = """
    import os, threading, torch, torch.distributed as dist
    class Samples(list):
        def __getitem__(self, index):
            if os.environ["RANK"] == "1":
                threading.Event().wait()  # here
            return torch.ones(1)
    if __name__ == "__main__":
        dist.init_process_group("gloo")
        for batch in torch.utils.data.DataLoader(Samples([0]), num_workers=1, multiprocessing_context="spawn"):
            dist.all_reduce(batch)
    """
    verdict = judge_job(body, prelude="", stall=3)
    assert verdict.culprit_ranks == [1], verdict.report
    assert_names_the_marked_line(verdict)


def test_the_epoch_of_a_plain_loop_is_the_samplers(judge_job):
    body = """
    sampler = torch.utils.data.DistributedSampler(range(8))
    for epoch in range(3):
        sampler.set_epoch(epoch)
        dist.broadcast(x, src=rank if epoch == 2 else 0)
    """
    assert judge_job(body).summary.endswith(", in epoch 2")


def test_the_users_code_is_found_when_it_is_installed_as_a_package(run_job, tmp_path):
    package = tmp_path / "lib/python3.11/site-packages/acme"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text(PRELUDE + "if rank:\n    dist.all_reduce(x)\ndist.barrier()\n")
    verdict = run_job("import acme\n", prelude="", env={"PYTHONPATH": str(package.parent)})
    assert (verdict.sites[0].file, verdict.sites[0].line) == (str(package / "__init__.py"), 10)


def test_hugging_faces_trainer_in_its_own_terms(judge_job):
    body = """
    import transformers
    class Evaluating(transformers.TrainerCallback):
        def on_epoch_end(self, arguments, state, control, **_):
            if state.is_world_process_zero and state.epoch == 2:
                trainer.evaluate(data)  # here
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
    data = [{"input_ids": row, "labels": row} for row in torch.ones(8, 4, dtype=torch.long)]
    arguments = transformers.TrainingArguments("out", use_cpu=True, ddp_backend="gloo", per_device_train_batch_size=2)
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Evaluating()])
    trainer.train()
    """
    verdict = judge_job(body)
    assert verdict.culprit_ranks == [0], verdict.report
    assert_names_the_marked_line(verdict)
    assert "Trainer.evaluate" in verdict.summary
    assert verdict.summary.endswith("in epoch 1, after 4 optimizer steps")


def test_a_sharded_optimizer_counts_each_step_once_and_its_state_needs_every_rank(run_job):
    verdict = run_job("""
        from torch.distributed.optim import ZeroRedundancyOptimizer
        model = DDP(nn.Linear(4, 4))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        for _ in range(3):
            model(x).sum().backward()
            optimizer.step()
        if rank == 0:
            optimizer.consolidate_state_dict()  # here
        dist.barrier()
    """)
    assert verdict.summary.endswith(
        "(in consolidate_state_dict), which rank 1 never called, after 3 optimizer steps"
    )
    assert_names_the_marked_line(verdict)


def test_an_exception_has_its_own_message_and_not_that_of_an_earlier_one_from_its_line(run_job):
    verdict = run_job("""
        for step in range(3):
            try:
                raise ValueError(f"step {step}")
            except ValueError:
                if (rank, step) == (1, 2):
                    dist.all_reduce(x)
            dist.barrier()
    """)
    assert "ValueError: step 2, then called an all_reduce" in verdict.summary


@pytest.mark.replay
def test_a_skip_in_a_hook_is_found_steps_before_the_frameworks_loop_ends(replay_job):
    body = """
        import torch, pytorch_lightning as pl
        class Model(pl.LightningModule):
            def validation_step(self, batch, index):
                if (self.global_rank, index) != (1, 1):
                    self.all_gather(batch)  # here
        trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", logger=False)
        trainer.validate(Model(), torch.utils.data.DataLoader(torch.ones(8, 2)), verbose=False)
        trainer.strategy.barrier()
    """
    verdict = replay_job(body, prelude="")
    assert (verdict.cause, verdict.culprit_ranks, verdict.blame) == ("skipped-collective", [1], "observed")
    assert_names_the_marked_line(verdict)
