"""Each bug blocks, and each fix ends, under plain torchrun. No rank loads anything of ours."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from hangproof_repros.catalogue import SCENARIOS

STILL_SECONDS = 3
# Loaded into torchrun and its workers: it only makes importing hangproof impossible, and shows stacks.
SITECUSTOMIZE = """
import faulthandler, os, signal, sys
set_handler = signal.signal  # Lightning resets every handler after `fit`
signal.signal = lambda number, handler: number == signal.SIGUSR2 or set_handler(number, handler)
sys.modules["hangproof"] = sys.modules["hangproof_repros"] = None
if "RANK" in os.environ:
    faulthandler.register(signal.SIGUSR2, os.open(f"stack-{os.getpid()}", os.O_WRONLY | os.O_CREAT))
"""


@contextlib.contextmanager
def torchrun(scenario, folder, *args):
    if reason := scenario.unavailable():
        pytest.skip(reason)
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    argv = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    env = {**os.environ, "PYTHONPATH": str(folder), "HANGPROOF_BACKEND": "gloo"}
    launcher = subprocess.Popen([*argv, scenario.script, *args], cwd=folder, env=env)
    try:
        yield launcher
    finally:
        if launcher.poll() is None:
            for pid in workers(folder):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            launcher.kill()
        launcher.wait()


def workers(folder):
    return [int(path.name.removeprefix("stack-")) for path in folder.glob("stack-*")]


def main_thread_states(pids):
    """A thread that is asleep, and has used no CPU since the last look, is blocked."""
    fields = [Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split() for pid in pids]
    return [(field[0], field[11], field[12]) for field in fields]


@pytest.mark.parametrize(
    "scenario", [s for s in SCENARIOS if "hang" in s.outcomes and s.cause], ids=lambda s: s.name
)
def test_the_bug_blocks(scenario, tmp_path):
    with torchrun(scenario, tmp_path) as launcher:
        before, since = None, time.monotonic()
        while time.monotonic() - since < STILL_SECONDS:
            time.sleep(0.1)
            assert launcher.poll() is None, "the job ended"
            states = main_thread_states(workers(tmp_path))
            if states != before or [state for state, *_ in states] != ["S", "S"]:
                before, since = states, time.monotonic()
        for pid in workers(tmp_path):
            os.kill(pid, signal.SIGUSR2)
        dumps = list(tmp_path.glob("stack-*"))
        while not all("<module>" in dump.read_text() for dump in dumps):
            time.sleep(0.05)
        for dump in dumps:
            stack = dump.read_text()
            assert scenario.script.name in stack
            assert "/torch/" in stack
        if scenario.name == "first_batch_buffers":
            assert not any("log_dir" in dump.read_text().replace(str(tmp_path), "") for dump in dumps)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.name)
def test_the_fix_ends(scenario, tmp_path):
    with torchrun(scenario, tmp_path, "--fixed") as launcher:
        assert launcher.wait() == 0
    assert len(list(tmp_path.glob("weights-*.pt"))) == 2
