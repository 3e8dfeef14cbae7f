"""`attach` finds the ranks under real launchers, and tells a long kernel from a hang."""

import importlib.util
import os
import shutil
import subprocess
import sys

import pytest

from hangproof.plugin import gpus
from live_jobs import attach, needs_ptrace, ranks_in, running
from support import HANGPROOF, TWO_RANKS, by_shell, marked_lines, report_in

pytestmark = [pytest.mark.exhaustive, needs_ptrace]

STALL = """\
import os, sys, threading, torch, torch.distributed as dist
from pathlib import Path

def stall():
    dist.barrier()
    loader = iter(torch.utils.data.DataLoader(range(8), num_workers=1, multiprocessing_context="fork"))
    next(loader)
    Path(f"pid-{dist.get_rank()}").write_text(str(os.getpid()))
    if dist.get_rank() == 1:
        threading.Event().wait()  # here
    dist.barrier()

def start(rank):
    dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=int(rank), world_size=2)
    stall()
"""
FROM_VARIABLE = "start(os.environ[sys.argv[1]])"
SPAWN = 'if __name__ == "__main__":\n    torch.multiprocessing.spawn(start, nprocs=2)'
LIGHTNING = """
import pytorch_lightning as pl

class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        stall()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

if __name__ == "__main__":
    trainer = pl.Trainer(accelerator="cpu", devices=2, strategy=sys.argv[1], logger=False, max_epochs=1)
    trainer.fit(Model(), torch.utils.data.DataLoader(range(8)))
"""
PYTHON = [sys.executable, "job.py"]
ACCELERATE = [sys.executable, "-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes=2"]
DEEPSPEED = [sys.executable, "-m", "deepspeed.launcher.launch", "--world_info=eyJsb2NhbGhvc3QiOiBbMCwgMV19"]
# The end of the script, the command, and the package that it needs.
LAUNCHERS = {
    "mp.spawn": (SPAWN, PYTHON, "torch"),
    "lightning ddp": (LIGHTNING, [*PYTHON, "ddp"], "pytorch_lightning"),
    "lightning ddp_spawn": (LIGHTNING, [*PYTHON, "ddp_spawn"], "pytorch_lightning"),
    "accelerate": (FROM_VARIABLE, [*ACCELERATE, "--main_process_port=0", "job.py", "RANK"], "accelerate"),
    "deepspeed": (FROM_VARIABLE, [*DEEPSPEED, "--no_local_rank", "job.py", "RANK"], "deepspeed"),
    "as srun": (
        FROM_VARIABLE,
        by_shell("job.py", "SLURM_PROCID", variables="SLURM_PROCID=$r SLURM_NTASKS=2"),
        "torch",
    ),
    "hangproof run": (FROM_VARIABLE, [*HANGPROOF, "run", "--stall=200", "job.py", "RANK"], "torch"),
    "hangproof watch": (
        FROM_VARIABLE,
        [*HANGPROOF, "watch", "--stall=200", "--", *TWO_RANKS, "job.py", "RANK"],
        "torch",
    ),
}


def assert_names_the_stall(report, folder):
    assert (report["outcome"], report["culprit_ranks"], report["world_size"]) == ("hang", [1], 2), report[
        "report"
    ]
    assert [report["sites"][0]["line"]] == marked_lines(folder / "job.py")


@pytest.mark.parametrize(("end", "command", "package"), LAUNCHERS.values(), ids=LAUNCHERS)
def test_from_the_launchers_pid(end, command, package, tmp_path):
    if not importlib.util.find_spec(package):
        pytest.skip(f"needs {package}")
    (tmp_path / "job.py").write_text(STALL + end)
    with running(command, tmp_path) as launcher:
        ranks_in(tmp_path, 2)
        assert_names_the_stall(attach(launcher.pid, cwd=tmp_path), tmp_path)
        assert_names_the_stall(attach("--inject", launcher.pid, cwd=tmp_path), tmp_path)
        assert launcher.poll() is None


def test_with_no_pid_it_takes_the_only_job_and_refuses_two(tmp_path):
    """In a PID namespace of its own, where there are no other jobs."""
    unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a PID namespace")
    (tmp_path / "job.py").write_text(STALL + SPAWN)
    script = f"""
        start() {{ mkdir $1; (cd $1; exec {sys.executable} ../job.py) & await $1; }}
        await() {{ until [ -s $1/pid-0 -a -s $1/pid-1 ]; do sleep 0.1; done; }}
        attach() {{ {" ".join(HANGPROOF)} attach --out $1 2> $1.error; }}
        attach none; start first; attach one; start second; attach two
    """
    subprocess.run([*unshare, "sh", "-c", script], cwd=tmp_path, env={**os.environ, "OMP_NUM_THREADS": "1"})
    assert "you have no torch.distributed job" in (tmp_path / "none.error").read_text()
    assert_names_the_stall(report_in(tmp_path / "one"), tmp_path)
    refusal = (tmp_path / "two.error").read_text()
    for job in ("first", "second"):
        assert f"hangproof attach {' '.join(map(str, ranks_in(tmp_path / job, 2)))} " in refusal


ON_GPUS = """\
import os, torch, torch.distributed as dist
from pathlib import Path
rank = int(os.environ["RANK"])
torch.cuda.set_device(rank)
dist.init_process_group("nccl")
x = torch.ones(4, device="cuda")
dist.all_reduce(x)
x[0].item()
def kernel():
    torch.cuda._sleep(10**12)
Path(f"pid-{rank}").write_text(str(os.getpid()))
"""
SLOW_STEPS = {
    "on all ranks": "kernel()\ndist.all_reduce(x)\nx[0].item()",
    "before a barrier": "kernel()\ndist.barrier()",
    "on one rank, which synchronizes": "if rank == 0:\n    kernel()\n    torch.cuda.synchronize()\ndist.barrier()",
    "on one rank, which goes on": "if rank == 0:\n    kernel()\ndist.all_reduce(x)\ntorch.cuda.synchronize()",
    "on the CPU of one rank": "if rank == 0:\n    torch.linalg.svd(torch.randn(12000, 12000))\ndist.barrier()",
}


@pytest.mark.multigpu
@pytest.mark.parametrize("step", SLOW_STEPS.values(), ids=SLOW_STEPS)
def test_hosts_that_spin_behind_a_long_kernel_are_no_hang(step, tmp_path, pytestconfig):
    gpus.require(pytestconfig, 2)
    (tmp_path / "job.py").write_text(ON_GPUS + step)
    with running([*TWO_RANKS, "job.py"], tmp_path) as launcher:
        ranks_in(tmp_path, 2)
        for options in ([], ["--inject"]):
            report = attach(*options, launcher.pid, cwd=tmp_path)
            assert (report["outcome"], report["culprit_ranks"]) == ("inconclusive", []), report["report"]
