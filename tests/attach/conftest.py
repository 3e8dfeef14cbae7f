import contextlib
import textwrap

import psutil
import pytest

from live_jobs import ranks_in, running
from support import wait_until

_SCRIPT = """\
import os, sys, threading, time
import torch
import torch.distributed as dist

def ready():
    with open(f"pid-{{dist.get_rank()}}", "w") as file:
        file.write(str(os.getpid()))

def main(rank):
    dist.init_process_group("gloo", f"file://{{os.getcwd()}}/store", rank=rank, world_size={nproc})
    x = torch.ones(4)
{body}

torch.multiprocessing.start_processes(main, nprocs={nproc}, start_method="fork")
"""


@pytest.fixture
def live_job(warm_python, tmp_path):
    """Start a job without hangproof, and give its ranks' pids once each has called `ready()` and gone to sleep."""

    def start(body, nproc=2, busy=(), **variables):
        script = _SCRIPT.format(nproc=nproc, body=textwrap.indent(textwrap.dedent(body), "    "))
        (tmp_path / "job.py").write_text(script)
        jobs.enter_context(running([*warm_python, "job.py"], tmp_path, **variables))
        pids = ranks_in(tmp_path, nproc)
        quiet = [psutil.Process(pid) for rank, pid in enumerate(pids) if rank not in busy]
        wait_until(lambda: all(each.status() == psutil.STATUS_SLEEPING for each in quiet))
        return pids

    with contextlib.ExitStack() as jobs:
        yield start
