"""Recovery testing: a job that loses ranks must end with the weights of one that lost none."""

import sys
from pathlib import Path

import torch

import hangproof

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
LAUNCH = [*TORCHRUN, "--max-restarts=2", Path(__file__).with_name("resuming.py")]


def final_weights(folder, faults):
    folder.mkdir()
    hangproof.watch(LAUNCH, cwd=folder, out=folder / "run", faults=faults)  # fails unless each fault fires
    return torch.load(folder / "last.pt")["model"]


def test_training_survives_a_kill_and_a_torn_checkpoint(tmp_path, capfd):
    undisturbed = final_weights(tmp_path / "undisturbed", [])
    faults = ["kill:rank=1,step=7", "torn-write:rank=0,checkpoint=1,attempt=2"]
    torch.testing.assert_close(final_weights(tmp_path / "disturbed", faults), undisturbed, rtol=0, atol=0)
    assert capfd.readouterr().out.count("rank 1 resumes after step 4") == 2
