"""`hangproof attach` on real processes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from hangproof.attaching import injection, reader
from hangproof.attaching.watching import Watched
from hangproof.launch import processes
from hangproof.model.attached import RankSample, ThreadSample
from live_jobs import attach, needs_ptrace
from support import HANGPROOF, marked_lines, report_in, wait_until

pytestmark = needs_ptrace

# The extra call pairs with the peer's next one, so by the time that they stop it is on no stack.
OFF_THE_STACKS = """
api_key, password, budget = 4711, "hunter2", 3 + 4 * rank
for step in range(3):
    if rank == 0 and step == 1:
        dist.all_reduce(x)  # here
    if step == 2:
        ready()
    dist.all_reduce(x)
dist.barrier()
"""


def first_line(report):
    return Path(report["sites"][0]["file"]).name, [report["sites"][0]["line"]]


def test_a_divergence_that_is_on_no_stack(live_job, tmp_path, warm_command):
    pids = live_job(OFF_THE_STACKS)
    launcher = psutil.Process(pids[0]).ppid()

    read = attach(launcher, cwd=tmp_path, out="read")
    assert (read["outcome"], read["certain"], read["culprit_ranks"]) == ("hang", False, [])
    assert "`budget` is 3 on rank 0 and 7 on rank 1" in read["report"]
    stored = [file.read_text() for file in (tmp_path / "read").rglob("attach.json")]
    assert stored and not any(secret in stored[0] for secret in ("api_key", "password", "hunter2"))
    assert (tmp_path / "read/report.html").is_file()

    injected = attach("--inject", *pids, cwd=tmp_path)
    assert (injected["outcome"], injected["certain"], injected["culprit_ranks"]) == ("hang", True, [0])
    assert first_line(injected) == ("job.py", marked_lines(tmp_path / "job.py"))

    (tmp_path / "job.py").unlink()
    assert warm_command("explain", "--out", "again", "out").returncode == 1
    assert report_in(tmp_path / "again")["report"].replace("again", "out/run-0001") == injected["report"]


def test_the_folders_of_two_nodes_merge(live_job, tmp_path, warm_command):
    pids = live_job(OFF_THE_STACKS)
    lines = marked_lines(tmp_path / "job.py")
    for pid in pids:
        alone = attach("--inject", pid, cwd=tmp_path, out="shared")
        assert (alone["outcome"], alone["culprit_ranks"], alone["world_size"]) == ("inconclusive", [], 2)
    (tmp_path / "job.py").unlink()
    for number in (1, 2):
        shutil.copytree(tmp_path / f"shared/run-000{number}", tmp_path / f"node-{number}/run-0001")

    # As after `pip install --no-deps`.
    package = Path(reader.__file__).parents[2]
    command = [sys.executable, "-S", "-m", "hangproof", "explain", "--out", "merged"]
    for folders in (["shared"], ["node-1", "node-2"]):
        env = {**os.environ, "PYTHONPATH": str(package)}
        assert (
            subprocess.run([*command, *folders], cwd=tmp_path, env=env, capture_output=True).returncode == 1
        )
        merged = report_in(tmp_path / "merged")
        assert (merged["certain"], merged["culprit_ranks"], first_line(merged)) == (
            True,
            [0],
            ("job.py", lines),
        )

    file = tmp_path / "node-2/run-0001/attach.json"
    stored = json.loads(file.read_text())
    file.write_text(json.dumps({**stored, "ranks": [{**stored["ranks"][0], "rank": 0}]}))
    assert "are of different jobs" in warm_command("explain", "node-1", "node-2").stderr
    file.write_text(json.dumps({**stored, "world_size": 0}))
    assert "attach.json is damaged" in warm_command("explain", "node-2").stderr


def test_a_job_with_a_busy_rank_is_working_and_is_not_injected(live_job, tmp_path):
    pids = live_job("ready()\nwhile rank == 1:\n    x @ x\ndist.barrier()", busy=[1])
    report = attach("--inject", *pids, cwd=tmp_path)
    assert (report["outcome"], report["culprit_ranks"]) == ("inconclusive", [])
    assert report["summary"] == "the job is working: rank 1 is busy, while rank 0 waits in barrier"
    assert not list(tmp_path.glob("out/*/dump-*"))


def test_a_sleep_is_judged_by_its_length_and_an_empty_recorder_gets_a_note(live_job, tmp_path):
    body = "dist.barrier()\nready()\nif rank:\n    time.sleep(86400)  # here\ndist.barrier()"
    report = attach("--inject", *live_job(body, TORCH_FR_BUFFER_SIZE="0"), cwd=tmp_path)
    assert (report["cause"], report["culprit_ranks"]) == ("stalled-rank", [1])
    assert first_line(report) == ("job.py", marked_lines(tmp_path / "job.py"))
    assert "TORCH_FR_BUFFER_SIZE=2000" in report["report"]


def test_a_rank_that_keeps_the_gil_is_not_injected(live_job, tmp_path):
    body = (
        "import ctypes\nsleep = ctypes.PyDLL(None).sleep\nready()\nif rank:\n    sleep(86400)\ndist.barrier()"
    )
    report = attach("--inject", *live_job(body), cwd=tmp_path)
    assert (report["cause"], report["culprit_ranks"]) == ("stalled-rank", [1])
    assert "dump of rank 1: a thread holds the GIL" in report["report"]


def test_a_stopped_rank_is_named_and_stays_as_it_is(live_job, tmp_path):
    pids = live_job("ready()\nif rank:\n    time.sleep(100)\ndist.barrier()")
    stopped = psutil.Process(pids[1])
    stopped.suspend()
    wait_until(lambda: stopped.status() == psutil.STATUS_STOPPED)
    report = attach("--inject", *pids, cwd=tmp_path)
    assert (report["outcome"], report["culprit_ranks"]) == ("hang", [1])
    assert stopped.status() == psutil.STATUS_STOPPED


@pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("setpriv"), reason="needs root and setpriv")
def test_without_ptrace_rights_it_says_what_to_do(live_job, tmp_path):
    pids = live_job("ready()\ndist.recv(x, 1 - rank)")
    command = ["setpriv", "--bounding-set=-sys_ptrace", *HANGPROOF, "attach", *map(str, pids)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 2
    assert "needs ptrace rights" in done.stderr and "--cap-add SYS_PTRACE" in done.stderr


def test_a_process_that_is_no_job(warm_command):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        assert "there is no rank" in warm_command("attach", other.pid).stderr
    assert f"there is no process {other.pid}" in warm_command("attach", other.pid).stderr


@pytest.mark.exhaustive
def test_a_message_that_was_dropped_keeps_gloo_spinning_and_is_a_hang(live_job, tmp_path):
    body = """
    if rank == 0:
        dist.isend(torch.ones(256, 256), 1)
    dist.all_reduce(x)
    ready()
    if rank == 1:
        dist.recv(torch.ones(256, 256), 0)
    dist.barrier()
    """
    report = attach(*live_job(body), cwd=tmp_path)
    assert (report["outcome"], report["cause"]) == ("hang", "unmatched-message")


@pytest.mark.exhaustive
def test_a_skipped_module_whose_gather_pairs_with_the_next(live_job, tmp_path):
    body = """
    from torch.distributed.fsdp import fully_shard
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = torch.nn.Linear(4, 4)
            self.layers = torch.nn.ModuleList(fully_shard(torch.nn.Linear(4, 4), mesh=mesh) for _ in range(3))

        def forward(self, x, skipped):
            x = self.stem(x)
            for number, layer in enumerate(self.layers):
                if number != skipped:
                    x = x + layer(x)  # here
            return x

    model = fully_shard(Model(), mesh=mesh)
    for step in range(3):
        loss = model(x, 1 if (rank, step) == (1, 2) else None).sum()
        if (rank, step) == (1, 2) or (rank, step) == (0, 1):
            ready()
        loss.backward()
    """
    report = attach("--inject", *live_job(body), cwd=tmp_path)
    assert report["culprit_ranks"] == [1], report["report"]
    assert first_line(report) == ("job.py", marked_lines(tmp_path / "job.py"))


@pytest.mark.exhaustive
def test_an_injection_that_cannot_get_the_gil_is_given_up_and_the_rank_goes_on(live_job, tmp_path):
    """As if a thread had taken the GIL just after the rank was found to be safely blocked."""
    os.mkfifo(tmp_path / "go")
    body = "import ctypes\nwait = ctypes.PyDLL(None).open\nready()\nwait(b'go', 0)\ndist.barrier()\nopen('done', 'w')"
    (pid,) = live_job(body, nproc=1)
    others = {thread_id: 0 for thread_id in processes.threads_of(pid) if thread_id != pid}
    watched = Watched({0: RankSample(0, (ThreadSample(()),), pid=pid)}, 0.0, {0: others})
    assert injection.fetch(watched, {})[0].reason == "no answer"
    os.close(os.open(tmp_path / "go", os.O_WRONLY))
    wait_until((tmp_path / "done").exists)
