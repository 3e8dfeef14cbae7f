"""Jobs that run with nothing of hangproof's in them, for `attach` to look into."""

import contextlib
import functools
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from hangproof.attaching.reader import StackReader
from support import report_in, wait_until

_STILL_SECONDS = 2.0


@functools.cache
def _has_ptrace_rights():
    """A sibling's memory is read, as `attach` is no ancestor of the ranks."""
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        return not subprocess.run(["sh", "-c", f": < /proc/{other.pid}/mem"], capture_output=True).returncode


needs_ptrace = pytest.mark.skipif(not _has_ptrace_rights(), reason="needs ptrace rights")


@contextlib.contextmanager
def running(command, cwd, **variables):
    """The command in the background. All its descendants are killed afterwards."""
    with open(Path(cwd) / "job.log", "a") as log:
        env = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
        launcher = subprocess.Popen(
            list(map(str, command)), cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        yield launcher
    finally:
        for process in [*family_of(launcher.pid)]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        launcher.wait()


def family_of(pid):
    with contextlib.suppress(psutil.Error):
        return [psutil.Process(pid), *psutil.Process(pid).children(recursive=True)]
    return []


def ranks_in(folder, count):
    """The pids of ranks that have each written theirs to `pid-RANK`."""
    files = [Path(folder) / f"pid-{rank}" for rank in range(count)]
    wait_until(lambda: all(file.exists() and file.read_text() for file in files))
    return [int(file.read_text()) for file in files]


def wait_until_blocked(launcher):
    """For a job that cannot say when it has hung. False if it ends instead."""
    reader, last, since = StackReader(), None, time.monotonic()
    while time.monotonic() - since < _STILL_SECONDS:
        if launcher.poll() is not None:
            return False
        time.sleep(0.2)
        threads = reader.read([process.pid for process in family_of(launcher.pid)[1:]])
        now = {pid: own[0].stack for pid, own in threads.items()}
        is_importing = any("importlib" in frame.file for stack in now.values() for frame in stack)
        if now != last or is_importing or not now:
            last, since = now, time.monotonic()
    return True


def attach(*args, cwd, out="out"):
    """The report.json of `hangproof attach`."""
    command = [sys.executable, "-m", "hangproof", "attach", "--out", out, *map(str, args)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.stdout and "Traceback" not in done.stderr, done.stderr
    report = report_in(Path(cwd) / out)
    assert done.returncode == (2 if report["outcome"] == "inconclusive" else 1)
    return report
