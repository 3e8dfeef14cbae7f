"""Measure hangproof beside its peers, in one run. Usage: python benchmarks/run.py [NAME...]"""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import xml.etree.ElementTree as ElementTree
from collections.abc import Callable, Sequence
from pathlib import Path

from torch.distributed.constants import default_pg_timeout

import hangproof

JOBS = Path(__file__).parent / "jobs"
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
ROUNDS = 5
LONG_CALLS = 2_000_000


def spread(values: Sequence[float], unit: str, digits: int = 2) -> str:
    low, middle, high = (f"{v:.{digits}f}" for v in (min(values), statistics.median(values), max(values)))
    return f"{middle} {unit} ({low} to {high}, n={len(values)})"


def further_tests(scratch: Path) -> None:
    """The time of each two-rank test after the first, as pytest reports it."""
    seconds = {}
    for name in ("under_ranks", "under_multi_process_test_case"):
        report = scratch / f"{name}.xml"
        argv = [
            sys.executable,
            "-m",
            "pytest",
            "-q",
            "-c",
            os.devnull,
            f"--rootdir={scratch}",
            "--noconftest",
        ]
        subprocess.run([*argv, f"--junitxml={report}", JOBS / f"{name}.py"], check=True, capture_output=True)
        seconds[name] = [float(case.attrib["time"]) for case in ElementTree.parse(report).iter("testcase")][
            1:
        ]
    ours, theirs = seconds.values()
    print("each further two-rank test")
    print("  hangproof             ", spread(ours, "s", 3))
    print("  MultiProcessTestCase  ", spread(theirs, "s"))
    print(
        f"  ratio                  1/{statistics.median(theirs) / statistics.median(ours):.1f} (target: 1/15)"
    )


def verdict_delay(scratch: Path) -> None:
    """From the last rank's blocking call until `run` has returned, with every process gone."""
    print(f"last rank blocked to verdict (target: 0.5 s; gloo's own timeout: {default_pg_timeout})")
    for kind in ("mismatch", "cycle"):
        delays = []
        for _ in range(2 * ROUNDS):
            hangproof.run(JOBS / "hang.py", args=[kind], cwd=scratch, out=scratch / "runs", expect="hang")
            delays.append(time.time() - max(float(path.read_text()) for path in scratch.glob("blocked-*")))
        ratio = default_pg_timeout.total_seconds() / statistics.median(delays)
        print(f"  {kind:22}", spread(delays, "s", 3), f"1/{ratio:,.0f} of gloo's timeout")


def recording_cost(scratch: Path) -> None:
    """The calling thread's CPU time per all_reduce, in alternating runs of 20 rounds each.

    Sleeping and waking cost CPU too, and vary with the machine's other work. So each run gives its best
    round, as `timeit` does, and its median one.
    """
    script = JOBS / "collectives.py"
    for nproc in (1, 2):
        rounds: dict[str, list[list[float]]] = {"torchrun": [], "an empty kernel": [], "hangproof": []}
        for _ in range(ROUNDS):
            for name, runs in rounds.items():
                if name == "hangproof":
                    hangproof.run(script, nproc, cwd=scratch, out=scratch / "runs")
                else:
                    argv = [*TORCHRUN, f"--nproc-per-node={nproc}", str(script), name]
                    subprocess.run(argv, cwd=scratch, check=True, capture_output=True)
                runs.append(json.loads((scratch / "microseconds").read_text()))
        estimates: dict[str, Callable[[list[float]], float]] = {"best": min, "median": statistics.median}
        for label, estimate in estimates.items():
            print(f"CPU per collective, {nproc} rank(s), {label} round (target: 40 µs added)")
            plain = statistics.median(map(estimate, rounds["torchrun"]))
            for name, runs in rounds.items():
                values = [estimate(run) for run in runs]
                middle = statistics.median(values)
                print(
                    f"  {name:22}",
                    spread(values, "µs", 1),
                    f"{middle - plain:+.1f} µs, x{middle / plain:.2f}",
                )


def hunt_rate(scratch: Path) -> None:
    """Trials per second over a whole hunt, its start included, beside launches of the same job by torchrun."""
    script, launches = JOBS / "training.py", []
    for _ in range(ROUNDS):
        start = time.monotonic()
        subprocess.run(
            [*TORCHRUN, "--nproc-per-node=2", script], cwd=scratch, check=True, capture_output=True
        )
        launches.append(time.monotonic() - start)
    start = time.monotonic()
    hangproof.hunt(script, seed=0, cwd=scratch, out=scratch / "runs")
    trials = json.loads((scratch / "runs/report.json").read_text())["hunt"]["trials"]
    rate, theirs = trials / (time.monotonic() - start), 1 / statistics.median(launches)
    print("runs of a small DDP job per second")
    print(f"  hangproof hunt         {rate:.2f} ({trials} trials)")
    print(f"  torchrun               {theirs:.3f}, each taking", spread(launches, "s"))
    print(f"  ratio                  {rate / theirs:.1f} (target: 15)")


def long_job(scratch: Path) -> None:
    """Memory and disk under `hangproof watch`, early and late in two million collectives.

    It has one rank: between two, on two cores, gloo itself would need an hour.
    """
    launch = f"{' '.join(TORCHRUN)} --nproc-per-node=1 {JOBS / 'long.py'} {LONG_CALLS} $SUPERVISOR"
    watch = f"export SUPERVISOR=$$; exec {sys.executable} -m hangproof watch --out runs -- {launch}"
    subprocess.run(["sh", "-c", watch], cwd=scratch, check=True, capture_output=True)
    first, *_, last = json.loads((scratch / "samples").read_text())
    print(f"megabytes after {LONG_CALLS // 10:,} and after {LONG_CALLS:,} collectives")
    for name in first:
        print(f"  {name:22} {first[name]:.1f}, then {last[name]:.1f}: x{last[name] / first[name]:.2f}")


BENCHMARKS: dict[str, Callable[[Path], None]] = {
    "tests": further_tests,
    "verdict": verdict_delay,
    "recording": recording_cost,
    "hunt": hunt_rate,
    "long": long_job,
}

if __name__ == "__main__":
    names = sys.argv[1:] or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        sys.exit(f"error: no benchmark is called {unknown[0]!r}; choose from {', '.join(BENCHMARKS)}")
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            BENCHMARKS[name](Path(folder))
