"""Each bug shows, and each report's fix ends, under plain torchrun. No rank loads anything of ours."""

import contextlib
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from hangproof_repros.catalogue import REPORTS, SCENARIOS

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
STILL_SECONDS = 3
# Loaded into torchrun and its workers. It makes importing hangproof impossible, and shows stacks. It also keeps
# a race in torch 2.13 out of the results: a gloo thread that wants the GIL while Python exits aborts the process.
SITECUSTOMIZE = """
import atexit, contextlib, faulthandler, glob, os, signal, sys, time
set_handler = signal.signal  # Lightning resets every handler after `fit`
signal.signal = lambda number, handler: number == signal.SIGUSR2 or set_handler(number, handler)
sys.modules["hangproof"] = sys.modules["hangproof_repros"] = None
if "RANK" in os.environ:
    faulthandler.register(signal.SIGUSR2, os.open(f"stack-{os.getpid()}", os.O_WRONLY | os.O_CREAT))

def gloo_is_at_work():
    for path in glob.glob("/proc/self/task/*/stat"):
        with contextlib.suppress(OSError), open(path) as file:
            name, _, state = file.read().rpartition(") ")
            if name.endswith("(pt_gloo_runloop") and not state.startswith("S"):
                return True

@atexit.register
def wait_for_gloo():
    while gloo_is_at_work() or gloo_is_at_work():  # twice, as the first look may hand a sleeper the GIL
        time.sleep(0.001)
"""
RIGHT_NUMBERS = {
    "swapped_reductions": lambda nproc: {"loss": 0.25 * nproc, "count": 64 * nproc},
    "metrics_in_set_order": lambda nproc: {f"class_{number}": number * nproc for number in range(16)},
    "logged_in_another_order": lambda nproc: {"day": 10, "night": 0},
    "unsharded_sampler": lambda nproc: {"utterances in an epoch": 128},
    "drift_past_ddp": lambda nproc: {"different models": 1},
}


def load(path):
    return torch.load(path, map_location="cpu", weights_only=False)


@pytest.fixture
def torchrun_command():
    return TORCHRUN


@contextlib.contextmanager
def torchrun(command, scenario, folder, *args):
    if reason := scenario.unavailable():
        pytest.skip(reason)
    if not args and scenario.is_harmless_here():
        pytest.skip("this release does not have the bug")
    (folder / "sitecustomize.py").write_text(SITECUSTOMIZE)
    path = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHONPATH": path, "HANGPROOF_BACKEND": "gloo", "PYTHONHASHSEED": "random"}
    launcher = subprocess.Popen([*command, scenario.script, *args], cwd=folder, env=env)
    try:
        yield launcher
    except AssertionError:
        if (
            launcher.poll() == 0
            and scenario.alone != "ends"
            and (change := scenario.fixed_upstream("pass", bool(args)))
        ):
            pytest.xfail(f"fixed upstream: {change}")
        raise
    finally:
        if launcher.poll() is None:
            for pid in workers(folder):
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(os.getpgid(pid), signal.SIGKILL)  # with its DataLoader workers
            launcher.kill()
        launcher.wait()


def workers(folder):
    return [int(path.name.removeprefix("stack-")) for path in folder.glob("stack-*")]


def main_threads(pids):
    """The state and the CPU ticks of each that is still running."""
    found = {}
    for pid in pids:
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{pid}/task/{pid}/stat").read_text().rpartition(")")[2].split()
            found[pid] = (fields[0], int(fields[11]) + int(fields[12]))
    return {pid: thread for pid, thread in found.items() if thread[0] != "Z"}


def wait_until_still(launcher, folder):
    """The blocked ranks, or none if the job ends. They sleep, and use no more CPU than polling a file does."""
    start, since, was_awake = {}, time.monotonic(), True
    while time.monotonic() - since < STILL_SECONDS:
        time.sleep(0.1)
        if launcher.poll() is not None:
            return []
        now = main_threads(workers(folder))
        awake = any(state != "S" for state, _ in now.values())
        worked = now.keys() != start.keys() or any(now[pid][1] - start[pid][1] > 5 for pid in now)
        if len(workers(folder)) < 2 or worked or (awake and was_awake):
            start, since = now, time.monotonic()
        was_awake = awake
    return list(start)


def ends_well_alone(scenario, folder):
    """Whether the bug's script ends, with the right numbers. Only then may a pass be put down to an upgrade."""
    folder.mkdir()
    with torchrun(TORCHRUN, scenario, folder) as launcher:
        wait_until_still(launcher, folder)
        if launcher.poll() != 0:
            return False
    right_numbers = RIGHT_NUMBERS.get(scenario.name)
    return right_numbers is None or load(folder / "result-0.pt") == right_numbers(2)


def those_that(alone):
    chosen = [scenario for scenario in SCENARIOS if scenario.alone == alone]
    return pytest.mark.parametrize("scenario", chosen, ids=lambda scenario: scenario.name)


@those_that("blocks")
def test_the_bug_blocks(torchrun_command, scenario, tmp_path):
    with torchrun(torchrun_command, scenario, tmp_path) as launcher:
        blocked = wait_until_still(launcher, tmp_path)
        assert len(blocked) == (1 if scenario.cause == "blocked-exit" else 2)
        for pid in blocked:
            os.kill(pid, signal.SIGUSR2)
        dumps = [tmp_path / f"stack-{pid}" for pid in blocked]
        deadline = time.monotonic() + 60
        while not all(scenario.script.name in dump.read_text() for dump in dumps):
            assert time.monotonic() < deadline, "a rank is not in the script"
            time.sleep(0.05)
        if scenario.name == "first_batch_buffers":
            assert not any("log_dir" in dump.read_text().replace(str(tmp_path), "") for dump in dumps)


@those_that("aborts")
def test_the_bug_aborts(torchrun_command, scenario, tmp_path, capfd):
    with torchrun(torchrun_command, scenario, tmp_path) as launcher:
        assert launcher.wait() == 1
    assert "SIGABRT" in capfd.readouterr().err


@those_that("ends")
def test_the_bug_ends_well_with_wrong_numbers(torchrun_command, scenario, tmp_path):
    with torchrun(torchrun_command, scenario, tmp_path) as launcher:
        assert launcher.wait() == 0
    if scenario.name == "monitor_wrong_best":
        assert load(tmp_path / "checkpoints" / "best.ckpt")["epoch"] != 1
    else:
        assert load(tmp_path / "result-0.pt") != RIGHT_NUMBERS[scenario.name](2)


@pytest.mark.parametrize("scenario", REPORTS, ids=lambda scenario: scenario.name)
def test_the_fix_ends(torchrun_command, scenario, tmp_path):
    with torchrun(torchrun_command, scenario, tmp_path, "--fixed") as launcher:
        assert launcher.wait() == 0
    assert len([*tmp_path.glob("weights-*.pt"), *tmp_path.glob("result-*.pt")]) == 2
