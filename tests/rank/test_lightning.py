"""Real Lightning jobs beyond the catalogue. The line that ends in `# here` must come first in `sites`."""

import pytest

from support import marked_lines

PRELUDE = """\
import os, threading
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader
rank = int(os.environ["RANK"])
data = DataLoader(torch.randn(16, 4), batch_size=2)
class Base(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch):
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
trainer = pl.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, enable_progress_bar=False)
"""

BROKEN = {
    "metrics in another order": ("desync", "reordered-collectives", [0, 1], """
class Model(Base):
    def on_train_epoch_end(self):
        for name in ("a", "b") if rank else ("b", "a"):
            self.log(name, 1.0, sync_dist=True)  # here
trainer.fit(Model(), data)
"""),
    "metric synced on one rank": ("desync", "extra-collective", [0], """
class Model(Base):
    def on_train_epoch_end(self):
        if self.trainer.is_global_zero:
            self.log("a", 1.0, sync_dist=True)  # here
trainer.fit(Model(), data)
"""),
    "hook for rank zero only": ("hang", "extra-collective", [0], """
class Saver(pl.Callback):
    @pl.utilities.rank_zero_only
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 6:
            trainer.save_checkpoint("step.ckpt")  # here
trainer.callbacks.append(Saver())
trainer.fit(Base(), data)
"""),
    "stop on one rank": ("hang", "uneven-steps", [1], """
class Model(Base):
    def on_train_batch_end(self, *_):
        self.trainer.should_stop = rank == 1 and self.global_step == 6  # here
trainer.fit(Model(), data)
"""),
    "step returns None": ("crash", "exception", [1], """
class Model(Base):
    def training_step(self, batch):  # here
        return None if rank else super().training_step(batch)
trainer.fit(Model(), data)
"""),
    "stall after fit": ("hang", "stalled-rank", [1], """
trainer.fit(Base(), data)
if rank == 1:
    threading.Event().wait()  # here
trainer.strategy.barrier()
"""),
}  # fmt: skip


@pytest.mark.parametrize(("outcome", "cause", "culprits", "body"), BROKEN.values(), ids=BROKEN)
def test_diagnosis(run_job, outcome, cause, culprits, body):
    verdict = run_job(body, prelude=PRELUDE, stall=3 if cause == "stalled-rank" else 60)
    assert (verdict.outcome, verdict.cause, verdict.culprit_ranks) == (outcome, cause, culprits), (
        verdict.report
    )
    assert [verdict.sites[0].line] == marked_lines(verdict.sites[0].file), verdict.report


MONITORED = """
class Model(Base):
    def validation_step(self, batch):
        if FOLLOWED:
            self.log("score", 1.0, sync_dist=True)
        elif rank == 0:
            self.log("score", 1.0, rank_zero_only=True)
trainer.callbacks.insert(0, pl.callbacks.{}(monitor="score"))
trainer.fit(Model(), data, data)
"""
REFUSED = {
    "ModelCheckpoint": ("sync_dist=True", MONITORED.format("ModelCheckpoint")),
    "EarlyStopping": ("sync_dist=True", MONITORED.format("EarlyStopping")),
    "None": ("times 0", """
class Model(Base):
    def training_step(self, batch):
        if rank == 0:
            return super().training_step(batch)
        return self.net(batch).sum() * 0 if FOLLOWED else None
trainer.fit(Model(), data)
"""),
}  # fmt: skip


@pytest.mark.parametrize(("words", "body"), REFUSED.values(), ids=REFUSED)
def test_lightnings_own_errors_get_advice_that_works(run_job, words, body):
    verdict = run_job(body, prelude=PRELUDE + "FOLLOWED = False\n")
    assert (verdict.cause, words in verdict.fix) == ("exception", True), verdict.report
    assert run_job(body, prelude=PRELUDE + "FOLLOWED = True\n").outcome == "pass"


def test_a_compiled_module_that_logs_under_names_of_its_own_passes(run_job):
    body = """
class Model(Base):
    def on_train_batch_end(self, outputs, *_):
        self.log(f"loss of rank {rank}", outputs["loss"], sync_dist=True, on_epoch=True)
trainer.fit(torch.compile(Model(), backend="eager"), data)
ours = [code() for code in torch._dynamo.convert_frame.input_codes.seen if "hangproof/" in code().co_filename]
assert not ours, ours
"""
    verdict = run_job(body, prelude=PRELUDE)
    assert verdict.outcome == "pass", verdict.report
