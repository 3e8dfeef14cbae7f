"""However a job ends, no rank, child of a rank, or server remains."""

import json
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from support import HANGPROOF, is_alive, processes_in, wait_until, write_job

UNRULY = """
import signal, subprocess
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
child = subprocess.Popen(["sleep", "999"])
daemon = subprocess.run("setsid sleep 999 >/dev/null & echo $!", shell=True, stdout=subprocess.PIPE, text=True)
with open(f"partial-{rank}", "w") as file:
    file.write(f"{os.getpid()} {child.pid} {daemon.stdout}")
os.rename(f"partial-{rank}", f"pids-{rank}")
dist.barrier()
"""
STUCK = "dist.barrier() if rank else time.sleep(999)\n"


def pids(folder):
    return [int(pid) for file in folder.glob("pids-*") for pid in file.read_text().split()]


@pytest.fixture
def start(tmp_path):
    started = []

    def launch(body, ready=lambda: len(pids(tmp_path)) == 6):
        argv = [*HANGPROOF, "run", "--out", "out", write_job(tmp_path, body)]
        started.append(
            subprocess.Popen(argv, cwd=tmp_path, stderr=subprocess.PIPE, text=True, start_new_session=True)
        )
        wait_until(ready)
        return started[-1]

    yield launch
    for supervisor in started:
        supervisor.kill()
        supervisor.wait()
        supervisor.stderr.close()


@pytest.mark.parametrize(
    ("ending", "outcome"),
    [("", "pass"), ("dist.broadcast(x, src=rank)\n", "hang"), ("1 / rank\ntime.sleep(999)\n", "crash")],
)
def test_after_a_verdict(run_job, tmp_path, ending, outcome):
    assert run_job(UNRULY + ending).outcome == outcome
    assert len(pids(tmp_path)) == 6
    assert not any(map(is_alive, pids(tmp_path)))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_after_an_interrupt(start, tmp_path, number):
    supervisor = start(UNRULY + "time.sleep(999)\n")
    os.killpg(supervisor.pid, number)
    _, said = supervisor.communicate()
    assert supervisor.returncode == 128 + number
    assert f"INTERRUPTED: the job was interrupted by {number.name}" in said
    assert "job.py:" in said
    assert processes_in(tmp_path) == []


def test_after_the_supervisors_whole_group_is_killed(start, tmp_path):
    os.killpg(start(UNRULY + STUCK).pid, signal.SIGKILL)
    wait_until(lambda: not processes_in(tmp_path), 30)


def test_after_the_supervisor_is_killed_while_servers_start(start, tmp_path):
    start(UNRULY + STUCK, ready=lambda: len(processes_in(tmp_path)) >= 3).kill()
    wait_until(lambda: not processes_in(tmp_path), 30)
    assert pids(tmp_path) == []


def test_after_a_server_is_killed(start, tmp_path):
    supervisor = start(UNRULY + STUCK)
    rank, child, daemon = map(int, (tmp_path / "pids-0").read_text().split())
    os.kill(psutil.Process(rank).ppid(), signal.SIGKILL)
    try:
        wait_until(lambda: supervisor.poll() is not None)
        assert supervisor.returncode == 2
        wait_until(lambda: not processes_in(tmp_path), 30)
        assert "error: the fork server died" in supervisor.stderr.read()
    finally:
        for pid in filter(is_alive, (child, daemon)):
            os.kill(pid, signal.SIGKILL)


HANDLER = """
import signal
def save_and_exit(*_):
    open(f"saved-{rank}", "w").close()
    sys.exit(0)
signal.signal(signal.SIGTERM, save_and_exit)
dist.barrier()
open(f"ready-{rank}", "w").close()
"""


def test_a_handler_that_exits_with_zero_runs_but_does_not_make_a_pass(start, tmp_path):
    supervisor = start(HANDLER + "time.sleep(999)\n", ready=lambda: len(list(tmp_path.glob("ready-*"))) == 2)
    supervisor.terminate()
    assert supervisor.wait() == 128 + signal.SIGTERM
    report = json.loads((tmp_path / "out/report.json").read_text())
    assert (report["outcome"], report["exit_codes"]) == ("interrupted", [0, 0])
    assert len(list(tmp_path.glob("saved-*"))) == 2


def test_nor_does_it_when_only_the_ranks_got_the_signal(run_job):
    verdict = run_job(HANDLER + "os.kill(os.getpid(), signal.SIGTERM)\ntime.sleep(999)\n")
    assert (verdict.outcome, verdict.cause, verdict.exit_codes) == ("interrupted", "signal", [0, 0])


def test_a_stopped_rank_is_named_and_killed(run_job, tmp_path):
    verdict = run_job(UNRULY + "rank and os.kill(os.getpid(), signal.SIGSTOP)\ndist.barrier()\n", stall=2)
    assert (verdict.outcome, verdict.culprit_ranks) == ("hang", [1])
    assert not any(map(is_alive, pids(tmp_path)))


def test_jobs_leak_no_descriptors(run_job):
    run_job("dist.barrier()\n")
    before = len(list(Path("/proc/self/fd").iterdir()))
    for body in ("dist.barrier()\n", "dist.broadcast(x, src=rank)\n", "1 / rank\n"):
        run_job(body)
    assert len(list(Path("/proc/self/fd").iterdir())) <= before


@pytest.mark.slow
def test_a_server_survives_many_verdicts_and_its_ranks_die_in_silence(run_job, capfd):
    causes = {run_job("dist.broadcast(x, src=rank)\n").cause for _ in range(30)}
    assert (causes, capfd.readouterr().err) == ({"argument-mismatch"}, "")
