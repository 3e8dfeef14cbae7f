"""HANGPROOF_MONITOR records a job that no hangproof command has started, and reports into its log."""

import contextlib
import os
import signal
import subprocess
import sys

import pytest

from support import (
    TWO_RANKS,
    by_shell,
    command,
    marked_lines,
    processes_in,
    report_in,
    wait_until,
    write_job,
)

HANG = """
    open(f"pid-{rank}", "w").write(str(os.getpid()))
    if rank == 1:
        dist.barrier()  # here
    dist.all_reduce(x)
    dist.all_reduce(x)
"""
SPAWNING = """
import torch, torch.distributed as dist, torch.multiprocessing as mp

def work(rank):
    dist.init_process_group("gloo", init_method="file://" + __file__ + ".store", rank=rank, world_size=2)
    dist.barrier()
    if rank == 1:
        raise KeyError("gone")  # here
    dist.barrier()

if __name__ == "__main__":
    mp.start_processes(work, nprocs=2, start_method="fork")
"""


@contextlib.contextmanager
def monitored(words, folder, monitor="runs"):
    with open(folder / "log", "w") as log:
        env = {**os.environ, "HANGPROOF_MONITOR": monitor}
        job = subprocess.Popen(words, cwd=folder, env=env, stdout=log, stderr=log)
    try:
        yield job
    finally:
        for pid in processes_in(folder):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        job.wait()


def run(words, folder, **options):
    with monitored(words, folder, **options) as job:
        status = job.wait(120)
        log = (folder / "log").read_text()  # as it is when a container would end
        wait_until(lambda: not processes_in(folder))
    return status, log


def test_a_program_that_is_no_rank_is_left_alone(tmp_path):
    script = "import sys; print('socket' in sys.modules)"
    assert run(["env", "SLURM_PROCID=0", "SLURM_NTASKS=8", sys.executable, "-c", script], tmp_path) == (
        0,
        "False\n",
    )
    assert os.listdir(tmp_path) == ["log"]


def test_a_crash_is_in_the_log_before_the_launcher_exits(tmp_path):
    script = write_job(tmp_path, SPAWNING, prelude="")
    (tmp_path / "psutil.py").write_text("raise SystemExit('the job has a module of this name')")
    status, log = run([sys.executable, script], tmp_path)
    assert (status, log.count("CRASH: rank 1 raised KeyError")) == (1, 1), log
    assert report_in(tmp_path / "runs")["sites"][0]["line"] == marked_lines(script)[0]
    assert sorted(os.listdir(tmp_path / "runs")) == ["report.html", "report.json", "run-0001"]


@pytest.mark.slow
def test_a_hang_is_reported_once_and_the_job_is_not_ended(tmp_path):
    script = write_job(tmp_path, HANG)
    with monitored(by_shell(script), tmp_path) as job:
        wait_until(lambda: "Full report" in (tmp_path / "log").read_text())
        report = report_in(tmp_path / "runs")
        assert (report["outcome"], report["culprit_ranks"]) == ("hang", [1])
        assert report["sites"][0]["line"] == marked_lines(script)[0]
        assert "in barrier at job.py" in command("status", cwd=tmp_path.parent).stdout
        assert (job.poll(), (tmp_path / "log").read_text().count("HANG")) == (None, 1)

        os.kill(int((tmp_path / "pid-1").read_text()), signal.SIGKILL)
        wait_until(lambda: job.poll() is not None and not processes_in(tmp_path))
    assert sorted(os.listdir(tmp_path / "runs")) == ["report.html", "report.json", "run-0001"]


@pytest.mark.exhaustive
def test_a_job_under_torchrun_passes(tmp_path):
    status, log = run(
        [*TWO_RANKS, write_job(tmp_path, "dist.barrier()\ndist.destroy_process_group()\n")], tmp_path
    )
    assert (status, log.count("PASS: 2 ranks")) == (0, 1), log


@pytest.mark.exhaustive
def test_a_folder_that_cannot_be_written_is_a_warning(tmp_path):
    script = write_job(tmp_path, "dist.barrier()\nprint('done')\n")
    _, log = run(by_shell(script), tmp_path, monitor="job.py")
    assert (log.count("done"), "it is a file; the job goes on unrecorded" in log) == (2, True), log


def test_under_watch_the_variable_starts_no_second_supervisor(watch, warm_python, tmp_path, monkeypatch):
    monkeypatch.setenv("HANGPROOF_MONITOR", "runs")
    verdict = watch(by_shell(write_job(tmp_path, "dist.barrier()\n"), python=warm_python))
    assert (verdict.outcome, (tmp_path / "runs").exists()) == ("pass", False), verdict.report
