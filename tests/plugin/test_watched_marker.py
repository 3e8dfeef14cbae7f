"""Tests that start their own ranks, through real pytest runs."""

import psutil
import pytest

from support import free_port, processes_in

SPAWNING = """
import os, time, pytest, torch, torch.distributed as dist

def rank_main(rank, store, how):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    dist.barrier()
    if how == "hangs" and rank == 1:
        dist.all_reduce(torch.ones(1))
    assert how != "raises" or rank == 0, "bad batch"
    dist.barrier()

def launch(folder, how, start_method="fork"):
    torch.multiprocessing.start_processes(rank_main, (folder / "store", how), 2, start_method=start_method)

@pytest.fixture
def once():
    open("set-up", "a").write("x")

@pytest.mark.watched
def test_hangs(tmp_path):
    launch(tmp_path, "hangs", "spawn")

@pytest.mark.watched
def test_passes(tmp_path, once):
    launch(tmp_path, "passes")

@pytest.mark.watched
def test_rank_raises(tmp_path):
    launch(tmp_path, "raises")

@pytest.mark.watched
def test_asserts_afterwards(tmp_path):
    launch(tmp_path, "passes")
    print("printed")
    assert [1, 2] == [1, 3]

@pytest.mark.watched(expect="extra-collective")
def test_expected(tmp_path):
    launch(tmp_path, "hangs")

@pytest.mark.watched
def test_starts_no_rank():
    pass

@pytest.mark.watched
def test_skips():
    pytest.skip("not today")

@pytest.mark.watched(timeout=2)
def test_stuck_by_itself():
    time.sleep(999)

@pytest.mark.watched(2)
def test_wrong_argument():
    pass
"""
LIGHTNING = """
import pytest, torch, pytorch_lightning as pl

class Model(pl.LightningModule):
    def __init__(self, broken):
        super().__init__()
        self.net, self.broken = torch.nn.Linear(4, 1), broken
    def training_step(self, batch):
        if self.broken and self.trainer.is_global_zero:
            self.all_gather(batch)
        return self.net(batch).sum()
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)

@pytest.mark.watched
@pytest.mark.parametrize(("strategy", "broken"), [("ddp", True), ("ddp", False), ("ddp_spawn", False)])
def test_fit(strategy, broken):
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=strategy, max_epochs=1, logger=False)
    trainer.fit(Model(broken), torch.utils.data.DataLoader(torch.ones(8, 4)))
    assert trainer.state.finished
"""


def test_each_way_that_a_watched_test_can_end(warm_pytester):
    pytester = warm_pytester
    pytester.makepyfile(test_job=SPAWNING)
    result = pytester.runpytest()
    result.assert_outcomes(passed=2, failed=5, skipped=1, errors=1)
    result.stdout.fnmatch_lines(
        [
            "@pytest.mark.watched: it takes no number of ranks*",
            "*_ test_hangs _*",
            "HANG (certain): rank 1 called all_reduce, which rank 0 never called",
            "  rank 1 * test_job.py:7 rank_main",
            "*_ test_rank_raises _*",
            "E * torch.multiprocessing.spawn.ProcessRaisedException*",
            "CRASH: rank 1 raised AssertionError: bad batch",
            "*_ test_asserts_afterwards _*",
            "E * At index 1 diff: 2 != 3",
            "printed",
            "*_ test_starts_no_rank _*",
            "INCONCLUSIVE: the command started no rank*",
            "*_ test_stuck_by_itself _*",
            "TIMEOUT*",
            "*time.sleep(999)",
        ]
    )
    assert (pytester.path / "set-up").read_text() == "x"
    fork_servers = {child.pid for child in psutil.Process().children()}  # they stay, for the next test
    assert set(processes_in(pytester.path)) <= fork_servers


@pytest.mark.exhaustive
def test_lightnings_own_launchers(pytester, monkeypatch):
    monkeypatch.setenv("MASTER_PORT", str(free_port()))
    pytester.makepyfile(test_job=LIGHTNING)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(
        ["HANG (certain): rank 0 called *self.all_gather*", "  rank 0 * test_job.py:9 *"]
    )
