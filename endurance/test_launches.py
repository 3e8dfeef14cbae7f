"""A thousand launches, passing and hanging mixed: every verdict is right, and nothing leaks."""

import json
import subprocess
import sys

import pytest

from support import processes_in

pytestmark = pytest.mark.timeout(7200)
JOBS = """
import os, random, sys
import pytest, torch, torch.distributed as dist

def job(kind):
    rank, x = dist.get_rank(), torch.ones(4)
    dist.all_reduce(x)
    if kind == "extra" and rank == 0:
        dist.broadcast(x, 0)
    elif kind == "cycle":
        dist.send(x, 1 - rank)
    elif kind == "crash" and rank == 1:
        raise ValueError
    dist.barrier()
    assert x.sum() == 8

def launched(kind):
    dist.init_process_group("gloo")
    job(kind)

EXPECTED = {"pass": ("pass", []), "extra": ("hang", [0]), "cycle": ("hang", [0, 1]), "crash": ("crash", [1])}
KINDS = random.Random(0).choices(list(EXPECTED), [5, 3, 1, 1], k=int(os.environ["LAUNCHES"]))
"""
IN_A_ROW = """
import json, os, threading
import hangproof, jobs
from hangproof.launch import processes

held = []
for kind in jobs.KINDS:
    verdict = hangproof.run(jobs.launched, args=[kind], check=False)
    assert (verdict.outcome, verdict.culprit_ranks) == jobs.EXPECTED[kind], verdict.report
    servers = processes.descendants(os.getpid())
    descriptors = [len(os.listdir(f"/proc/{pid}/fd")) for pid in (os.getpid(), *servers)]
    held.append([threading.active_count(), *descriptors])
print(json.dumps(held))
"""
AS_TESTS = """
import pytest, jobs

def case(number, kind):
    return pytest.param(kind, id=f"{number}-{kind}", marks=pytest.mark.ranks(2, expect=jobs.EXPECTED[kind][0]))

@pytest.mark.parametrize("kind", [case(*pair) for pair in enumerate(jobs.KINDS)])
def test_job(kind):
    jobs.job(kind)
"""


@pytest.fixture
def launches(folder, repeats, monkeypatch):
    monkeypatch.setenv("LAUNCHES", str(repeats(1000)))
    (folder / "jobs.py").write_text(JOBS)
    return repeats(1000)


def test_in_a_row(folder, launches, leftovers):
    done = subprocess.run([sys.executable, "-c", IN_A_ROW], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    held = json.loads(done.stdout.splitlines()[-1])
    assert len(held) == launches and held[-1] == held[0]
    assert (processes_in(folder), leftovers()) == ([], [])


def test_under_four_workers_on_busy_cores(folder, launches, leftovers, busy_cores):
    (folder / "test_jobs.py").write_text(AS_TESTS)
    argv = [sys.executable, "-m", "pytest", "-q", "-n4", "--basetemp=scratch", "--maxfail=5", "test_jobs.py"]
    done = subprocess.run(argv, capture_output=True, text=True)
    assert done.returncode == 0 and f"{launches} passed" in done.stdout, done.stdout[-8000:]
    assert (processes_in(folder), leftovers()) == ([], [])
