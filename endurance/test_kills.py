"""SIGKILL at a random moment: nothing is left after 2 s, the next run works, and the folder can be explained."""

import os
import random
import signal
import subprocess
import sys
import time

import psutil
import pytest

from support import HANGPROOF, TWO_RANKS, command, processes_in, wait_until, write_job

pytestmark = pytest.mark.timeout(3600)
FOR_EVER = """
import subprocess
subprocess.Popen("setsid sleep 999 & sleep 999", shell=True)
open("running", "w").close()
while True:
    dist.all_reduce(x)
"""
TESTS = """
import subprocess, pytest, torch.distributed as dist

@pytest.mark.ranks(2)
@pytest.mark.parametrize("repeat", range(10_000))
def test_short(repeat):
    subprocess.Popen("setsid sleep 999 & sleep 999", shell=True)
    open("running", "w").close()
    dist.barrier()
"""
COMMANDS = {
    "run": [*HANGPROOF, "run", "job.py"],
    "watch": [*HANGPROOF, "watch", "--", *TWO_RANKS, "job.py"],
    "pytest": [sys.executable, "-m", "pytest", "-x", "--basetemp=scratch", "test_short.py"],
}


def children_of(pid):
    return [process.pid for process in psutil.process_iter(["ppid"]) if process.info["ppid"] == pid]


@pytest.mark.parametrize("victim", ["supervisor", "server"])
@pytest.mark.parametrize("front", COMMANDS)
def test_a_kill_at_any_moment(folder, repeats, front, victim):
    write_job(folder, FOR_EVER)
    write_job(folder, "dist.barrier()\n", name="next.py")
    (folder / "test_short.py").write_text(TESTS)
    chance, start_up = random.Random(f"{front} {victim}"), None
    for _ in range(repeats(12)):
        (folder / "running").unlink(missing_ok=True)
        began = time.monotonic()
        top = subprocess.Popen(COMMANDS[front], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        try:
            if start_up and chance.random() < 0.5:
                time.sleep(chance.uniform(0, start_up))
            else:
                wait_until((folder / "running").exists)
                start_up = time.monotonic() - began
                time.sleep(chance.uniform(0, 1))
            pids = [top.pid] if victim == "supervisor" else wait_until(lambda top=top: children_of(top.pid))
            os.kill(chance.choice(pids), signal.SIGKILL)
            if front == "pytest" and victim == "server":  # an idle server is replaced, and the tests go on
                time.sleep(1)
                top.send_signal(signal.SIGINT)
            top.wait(60)
            wait_until(lambda: not processes_in(folder), 2)
        finally:
            top.kill()
            top.wait()
        for run in sorted(folder.glob(".hangproof/runs/0*"))[-1:]:
            explained = command("explain", run, cwd=folder)
            assert explained.stdout and "Traceback (most" not in explained.stderr, explained.stderr
            assert not explained.stdout.startswith(("HANG", "DESYNC")), explained.stdout
    assert command("run", "next.py", cwd=folder).returncode == 0
