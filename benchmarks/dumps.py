"""`hangproof explain` on the Flight Recorder dumps of 1,024 ranks, beside only loading the same files."""

from __future__ import annotations

import pickle
import resource
import shutil
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.common import HANGPROOF, JOBS, compare, quietly

_RANKS, _CULPRIT, _ROUNDS = 1024, 7, 3
_LOADING = """
import gc, pathlib, sys, {0}
gc.disable()
for file in pathlib.Path(sys.argv[1]).iterdir():
    {0}.loads(file.read_bytes())
"""


def many_dumps(scratch: Path) -> None:
    roles = ("peer", "culprit")
    for role in roles:
        quietly([sys.executable, JOBS / "dumping.py", scratch, role], scratch)
    pickles = [(scratch / f"{role}.pickle").read_bytes() for role in roles]
    forms = {
        "pickles as torch writes them": ("pickle", pickles),
        "pickles saved again by Python": ("pickle", [pickle.dumps(pickle.loads(data)) for data in pickles]),
        "JSON": ("json", [(scratch / f"{role}.json").read_bytes() for role in roles]),
    }
    for form, (module, (peer, culprit)) in forms.items():
        folder = scratch / "dumps"
        folder.mkdir()
        for rank in range(_RANKS):
            (folder / f"trace_{rank}").write_bytes(culprit if rank == _CULPRIT else peer)
        commands = {
            f"{module}.loads": ([sys.executable, "-c", _LOADING.format(module), str(folder)], ""),
            "hangproof explain": ([*HANGPROOF, "explain", str(folder)], f"HANG (certain): rank {_CULPRIT} "),
        }
        rounds = [{name: _measure(*each) for name, each in commands.items()} for _ in range(_ROUNDS)]
        title = f"{_RANKS:,} dumps of 2,000 entries, {len(peer) // 1000} kB each: {form}"
        compare(title, {name: [each[name][0] for each in rounds] for name in commands}, "s")
        compare("the same, in CPU time", {name: [each[name][1] for each in rounds] for name in commands}, "s")
        shutil.rmtree(folder)


def _measure(argv: list[str], expected: str) -> tuple[float, float]:
    """Seconds on the clock, and of CPU in all its processes."""
    start, used = time.monotonic(), _cpu_of_children()
    done = subprocess.run(argv, capture_output=True, text=True)
    if done.stderr or not done.stdout.startswith(expected):
        raise SystemExit(f"the generated dumps were misjudged: {done.stdout[:300]}{done.stderr[-3000:]}")
    return time.monotonic() - start, _cpu_of_children() - used


def _cpu_of_children() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
