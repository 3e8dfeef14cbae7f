"""What `attach` takes for progress, in a process that wakes once while it is watched."""

import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from hangproof.attaching import watching
from hangproof.attaching.reader import StackReader
from hangproof.launch import processes
from live_jobs import needs_ptrace
from support import wait_until

pytestmark = needs_ptrace

JOB = """
import os
def poll():
    return os.write(1, b".") and not os.read(0, 1)
def fetch(tries=0):
    while True:
        {}
fetch()
"""


class WakingReader(StackReader):
    """It wakes the job after the first sample, and takes each sample while the job waits."""

    def __init__(self, job):
        super().__init__()
        self.job, self.reads = job, 0

    def read(self, pids):
        self.reads += len(pids)
        if pids and self.reads == 2:
            self.job.stdin.write(b".")
        if pids and self.reads <= 2:
            self.job.stdout.read(1)
            wait_until(lambda: processes.state_of(self.job.pid) == psutil.STATUS_SLEEPING)
        return super().read(pids)


@pytest.mark.parametrize(
    ("turn", "has_moved"),
    [
        ("success, data = poll(), None", False),  # as a DataLoader does at its first timeout
        ("if is_ready := poll(): break", False),
        ("for _ in iter(poll, True): pass", False),
        ("poll(); tries += 1", True),
        ("batch = [tries, poll()]; tries = batch", True),
    ],
)
def test_only_a_changed_value_is_progress(turn, has_moved, tmp_path):
    (script := tmp_path / "job.py").write_text(JOB.format(turn))
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, script], **pipes) as job:
        try:
            rank = SimpleNamespace(pid=job.pid, has_gpu=False, backends=(), cwd=str(tmp_path))
            main = watching.watch({0: rank}, WakingReader(job)).samples[0].main
        finally:
            job.kill()
    assert main.wakeups and main.has_moved == has_moved
