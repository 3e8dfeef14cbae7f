"""What the benchmarks share."""

from __future__ import annotations

import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

JOBS = Path(__file__).parent / "jobs"
HANGPROOF = [sys.executable, "-m", "hangproof"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
ROUNDS = 5
_MEASURING = """
import resource, subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[1:])
print(time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def spread(values: Sequence[float], unit: str, digits: int = 2) -> str:
    low, middle, high = (f"{v:.{digits}f}" for v in (min(values), statistics.median(values), max(values)))
    return f"{middle} {unit} ({low} to {high}, n={len(values)})"


def compare(title: str, samples: Mapping[str, Sequence[float]], unit: str, digits: int = 2) -> None:
    """Each beside the first."""
    print(title)
    first = statistics.median(next(iter(samples.values())))
    for name, values in samples.items():
        middle = statistics.median(values)
        ratio = f"x{middle / first:.3f}" if middle * 2 > first else f"1/{first / middle:.1f}"
        print(
            f"  {name:26}",
            spread(values, unit, digits),
            f"{middle - first:+.{digits}f} {unit},",
            ratio,
            flush=True,
        )


def quietly(argv: Sequence[object], cwd: Path, **options: Any) -> None:
    done = subprocess.run(list(map(str, argv)), cwd=cwd, capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(f"{' '.join(done.args)} exited with {done.returncode}:\n{done.stderr[-3000:]}")


def measured_alone(argv: Sequence[str]) -> tuple[str, float, float]:
    """What a command prints, its seconds, and its peak memory in MB.

    A small process is in between: a child's peak starts from its parent's, and we have imported torch.
    """
    done = subprocess.run(
        [sys.executable, "-c", _MEASURING, *argv], capture_output=True, text=True, check=True
    )
    printed, _, figures = done.stdout.rstrip().rpartition("\n")
    seconds, kilobytes = map(float, figures.split())
    return printed, seconds, kilobytes / 1000


def timed(argv: Sequence[object], cwd: Path) -> float:
    start = time.monotonic()
    quietly(argv, cwd)
    return time.monotonic() - start
