"""Helpers for tests that run real jobs."""

import os
import subprocess
import sys
import textwrap
import time
from pathlib import Path

HANGPROOF = [sys.executable, "-m", "hangproof"]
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


def command(*args, cwd, **options):
    return subprocess.run([*HANGPROOF, *map(str, args)], cwd=cwd, capture_output=True, text=True, **options)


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
