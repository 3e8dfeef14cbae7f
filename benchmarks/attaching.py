"""`hangproof attach` on a hung job of 8 ranks, beside one `py-spy dump` of each rank in turn."""

from __future__ import annotations

import contextlib
import os
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.common import HANGPROOF, ROUNDS, TORCHRUN, compare
from hangproof.supervise.stacks import find_py_spy

_RANKS = 8
# Rank 3 skips a step, after enough of them to fill Flight Recorder's buffer.
_JOB = """\
import pathlib, torch, torch.distributed as dist
dist.init_process_group("gloo")
rank, x = dist.get_rank(), torch.zeros(4)
for step in range(2100):
    if step == 2099:
        pathlib.Path(f"ready-{rank}").touch()
        if rank == 3:
            break
    dist.all_reduce(x)
dist.barrier()
"""


def attach_time(scratch: Path) -> None:
    (scratch / "job.py").write_text(_JOB)
    command = [*TORCHRUN, f"--nproc-per-node={_RANKS}", "job.py"]
    launcher = psutil.Popen(command, cwd=scratch, env={**os.environ, "OMP_NUM_THREADS": "1"})
    try:
        while len(list(scratch.glob("ready-*"))) < _RANKS and launcher.poll() is None:
            time.sleep(0.1)
        dumps = [[str(find_py_spy()), "dump", "--pid", str(rank.pid)] for rank in launcher.children()]
        attach, named = [*HANGPROOF, "attach", str(launcher.pid)], "rank 3 "
        commands = {
            "py-spy dump, 8 times": (dumps, ""),
            "hangproof attach": ([attach], f"HANG (not certain): {named}"),
            "hangproof attach --inject": ([[*attach, "--inject"]], f"HANG (certain): {named}"),
        }
        rounds = [{name: _seconds(*each, scratch) for name, each in commands.items()} for _ in range(ROUNDS)]
    finally:
        for process in [*launcher.children(), launcher]:
            with contextlib.suppress(psutil.Error):
                process.kill()
        launcher.wait()
    samples = {name: [each[name] for each in rounds] for name in commands}
    compare(f"A hung job of {_RANKS} ranks on gloo, to the report and the page", samples, "s")


def _seconds(commands: list[list[str]], expected: str, cwd: Path) -> float:
    start = time.monotonic()
    for command in commands:
        done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
        if not done.stdout.startswith(expected):
            raise SystemExit(f"{' '.join(command)} did not print {expected!r}:\n{done.stdout}{done.stderr}")
    return time.monotonic() - start
