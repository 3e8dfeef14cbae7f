"""Helpers for tests that run real jobs."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import textwrap
import time
from pathlib import Path

HANGPROOF = [sys.executable, "-m", "hangproof"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ONE_NODE = ["--standalone", "--nproc-per-node=2"]
TWO_RANKS = [*TORCHRUN, *ONE_NODE]
PRELUDE = """\
import os, sys, time
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
x = torch.ones(4)
"""


def write_job(folder, body, prelude=PRELUDE, name="job.py"):
    path = Path(folder) / name
    path.write_text(prelude + textwrap.dedent(body), encoding="utf-8")
    return path


def marked_lines(path):
    return [
        n for n, line in enumerate(Path(path).read_text().splitlines(), start=1) if line.endswith("# here")
    ]


def assert_names_the_marked_line(verdict, script="job.py"):
    first = verdict.sites[0]
    assert (Path(first.file).name, [first.line]) == (Path(script).name, marked_lines(script)), verdict.report


def command(*args, cwd, **options):
    return subprocess.run([*HANGPROOF, *map(str, args)], cwd=cwd, capture_output=True, text=True, **options)


@contextlib.contextmanager
def started(*args, cwd, log="log", **options):
    """The command, in the background, with its output in a file."""
    with open(Path(cwd) / log, "w") as file:
        options = {"stdout": file, "stderr": file, "start_new_session": True, **options}
        process = subprocess.Popen([*HANGPROOF, *map(str, args)], cwd=cwd, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def by_shell(script, *args, variables="RANK=$r WORLD_SIZE=2", python=(sys.executable,)):
    """A command that starts two ranks as a launch script does. The rendezvous is the job's own business."""
    program = " ".join([*python, str(script), *args])
    each = f"{variables} MASTER_ADDR=127.0.0.1 MASTER_PORT={free_port()} {program}"
    return ["sh", "-c", f"for r in 0 1; do {each} & done; wait"]


def by_torchrun(python, *options):
    """torchrun and its workers, in that Python. The script and its arguments follow."""
    return [*python, "-m", "torch.distributed.run", *options, "--no-python", *python]


_ports = iter(range(1000))


def free_port():
    """From below the range that the kernel hands out, and apart for each xdist worker, so nobody takes it."""
    first = 20000 + 1000 * (int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:]) % 9)
    for offset in _ports:
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", first + offset))
            return first + offset
    raise AssertionError("no port is free")


def report_in(folder):
    return json.loads((Path(folder) / "report.json").read_text())


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def processes_in(folder):
    """Live processes that were started in this folder, which only the test's own job uses."""
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            if os.readlink(f"/proc/{name}/cwd") == str(folder) and int(name) != os.getpid():
                found.append(int(name))
        except OSError:
            continue
    return found


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.02)
    return result
