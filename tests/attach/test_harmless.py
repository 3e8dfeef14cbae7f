"""`attach` leaves a job as it was: also with `--inject`, and also if it is interrupted."""

import contextlib
import os
import random
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from hangproof.plugin import gpus
from live_jobs import attach, needs_ptrace, ranks_in, running
from support import HANGPROOF, TWO_RANKS, report_in, wait_until

pytestmark = [pytest.mark.exhaustive, needs_ptrace]

# It trains for STEPS steps, or until there is a file `stop`. With PAUSE, rank 1 waits once for the pipe `go`.
# PACE keeps the number of steps down, as they are all run again.
TRAINING = """\
import os, sys, time, torch, torch.distributed as dist
from pathlib import Path
backend, rank = os.environ["BACKEND"], int(os.environ["RANK"])
device = torch.device(f"cuda:{rank}" if backend == "nccl" else "cpu")
if backend == "nccl":
    torch.cuda.set_device(device)
dist.init_process_group(backend)
torch.manual_seed(rank)
layers = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.Tanh(), torch.nn.Linear(256, 1))
model = torch.nn.parallel.DistributedDataParallel(layers.to(device))
optimizer, losses = torch.optim.Adam(model.parameters()), []
while len(losses) < int(os.environ["STEPS"]):
    if len(losses) == 3:
        modules = set(sys.modules)
        Path(f"pid-{rank}").write_text(str(os.getpid()))
        if rank == 1 and "PAUSE" in os.environ:
            Path("go").read_text()
    batch = torch.randn(2048, 64).to(device)
    loss = (model(batch) - batch[:, :1].sin()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses.append(loss.item().hex())
    time.sleep(float(os.environ.get("PACE", 0)))
    stop = torch.tensor(float(os.path.exists("stop")), device=device)
    dist.all_reduce(stop)
    if stop.item():
        break
Path(f"losses-{rank}").write_text("\\n".join(losses))
Path(f"imported-{rank}").write_text(" ".join(set(sys.modules) - modules))
dist.barrier()
os._exit(0)
"""


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.multigpu)])
def backend(request):
    if request.param == "nccl":
        gpus.require(request.config, 2)
    return request.param


@contextlib.contextmanager
def training(folder, backend, steps, **variables):
    folder.mkdir(exist_ok=True)
    (folder / "job.py").write_text(TRAINING)
    os.mkfifo(folder / "go")
    with running([*TWO_RANKS, "job.py"], folder, BACKEND=backend, STEPS=str(steps), **variables) as launcher:
        yield launcher, ranks_in(folder, 2)
        assert launcher.wait() == 0, (folder / "job.log").read_text()


def assert_same_losses_as_undisturbed(folder, backend):
    losses = [(folder / f"losses-{rank}").read_text() for rank in range(2)]
    with training(folder / "alone", backend, len(losses[0].split())):
        pass
    assert losses == [(folder / f"alone/losses-{rank}").read_text() for rank in range(2)]


def tracers_of(pid):
    lines = (line for file in Path(f"/proc/{pid}/task").glob("*/status") for line in _lines(file))
    return {line.split()[1] for line in lines if line.startswith("TracerPid")} - {"0"}


def _lines(file):
    with contextlib.suppress(OSError):
        return file.read_text().splitlines()
    return []


@pytest.mark.timeout(1200)
def test_100_attaches_to_a_working_job(backend, tmp_path, warm_command):
    with training(tmp_path, backend, 10**9, PACE="0.03") as (launcher, _):
        for number in range(100):
            done = warm_command("attach", *["--inject"][: number % 2], "--out", "out", launcher.pid)
            assert report_in(tmp_path / "out")["summary"].startswith("the job is working"), done.stdout
        (tmp_path / "stop").touch()
    assert_same_losses_as_undisturbed(tmp_path, backend)


def test_injecting_imports_nothing_in_the_rank(backend, tmp_path):
    with training(tmp_path, backend, 10, PAUSE="1") as (launcher, _):
        assert attach("--inject", launcher.pid, cwd=tmp_path)["culprit_ranks"] == [1]
        assert {file.name[-1] for file in tmp_path.glob("out/*/dump-*")} == {"0", "1"}
        (tmp_path / "go").write_text("")
    assert [(tmp_path / f"imported-{rank}").read_text() for rank in range(2)] == ["", ""]
    assert_same_losses_as_undisturbed(tmp_path, backend)


@pytest.mark.timeout(600)
def test_interrupted_at_any_moment(tmp_path):
    """Most signals come as an injector starts, and go to all that a terminal or a tree's killer would reach."""
    chance, interrupted = random.Random(0), 0
    with training(tmp_path, "gloo", 10, PAUSE="1") as (launcher, ranks):
        for number in range(36):
            command = [*HANGPROOF, "attach", "--inject", str(launcher.pid)]
            with psutil.Popen(
                command, cwd=tmp_path, start_new_session=True, stdout=subprocess.DEVNULL
            ) as ours:
                if number % 4:
                    wait_until(lambda: ours.poll() is not None or has_an_injector(ours))
                with contextlib.suppress(psutil.TimeoutExpired, psutil.NoSuchProcess, ProcessLookupError):
                    with contextlib.suppress(psutil.TimeoutExpired):
                        ours.wait(chance.uniform(0, 0.15 if number % 4 else 1.0))
                    sent = (signal.SIGINT, signal.SIGTERM, signal.SIGKILL)[number % 3]
                    family = ours.children(recursive=True)
                    os.killpg(ours.pid, sent)
                    interrupted += 1
                    for process in family:
                        process.send_signal(sent)
            wait_until(lambda: not any(map(tracers_of, ranks)))
            assert [psutil.Process(pid).status() for pid in ranks].count(psutil.STATUS_STOPPED) == 0
        (tmp_path / "go").write_text("")
    assert interrupted
    assert_same_losses_as_undisturbed(tmp_path, "gloo")


def has_an_injector(process):
    with contextlib.suppress(psutil.Error):
        return any("injector.py" in " ".join(child.cmdline()) for child in process.children())
    return False
