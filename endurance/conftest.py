"""Long and unkind tests, outside the default run. HANGPROOF_ENDURANCE=0.1 runs a tenth of the repeats."""

import os
import subprocess
import sys
import tempfile

import pytest


@pytest.fixture
def repeats():
    return lambda count: max(2, round(count * float(os.environ.get("HANGPROOF_ENDURANCE", "1"))))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def leftovers(monkeypatch):
    """What the jobs have left in a temporary folder of their own. torch keeps a cache there itself."""
    with tempfile.TemporaryDirectory() as own:
        monkeypatch.setenv("TMPDIR", own)
        yield lambda: [name for name in os.listdir(own) if not name.startswith("torchinductor_")]


@pytest.fixture
def busy_cores():
    loops = [
        subprocess.Popen([sys.executable, "-c", "while True: pass"], cwd="/") for _ in os.sched_getaffinity(0)
    ]
    yield
    for loop in loops:
        loop.kill()
        loop.wait()
