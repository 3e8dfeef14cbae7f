"""What a job pays for being recorded and supervised."""

from __future__ import annotations

import json
import math
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from benchmarks import turns
from benchmarks.common import HANGPROOF, JOBS, ROUNDS, TORCHRUN, compare, spread
from benchmarks.turns import COMPARING, NO_COMPILER, Figures, Job

LONG_CALLS = 2_000_000
_STAND_IN = Path(sys.prefix, "stand-in")
_TURNS = {1: 100, 2: 12}  # in a launch, by its ranks. With two, a turn takes most of a second
_STEP_MS, _SOME_ROWS = 50, 400
_STEP_LAUNCHES, _STUDENTS_T = 10, 2.26  # for a 95% interval from that many


def recording_cost(scratch: Path) -> None:
    """The calling thread's CPU time per all_reduce."""
    turns.compile_recorder(scratch)
    for nproc in (1, 2):
        ways = ("torchrun", "an empty kernel", "DETAIL", NO_COMPILER, "hangproof")
        figures = turns.measure(scratch, Job("collectives.py", nproc), ways, turns=_TURNS[nproc])
        _compare_calls(f"CPU per collective, {nproc} rank(s)", figures)


def backward_cost(scratch: Path) -> None:
    """The same on autograd's device thread, with NCCL, on each release that `make stand-in` has built."""
    pythons = sorted(str(path.parent / "bin/python") for path in _STAND_IN.glob("*/built"))
    if not pythons:
        print("the CPU per collective in a backward pass needs `make stand-in`")
    for python in pythons:
        turns.compile_recorder(scratch, python)
        ways = ("torchrun", "DETAIL", NO_COMPILER, "hangproof")
        figures = turns.measure(scratch, Job("backward.py", 1, python=python), ways, turns=_TURNS[1])
        _compare_calls(
            f"CPU per collective in a backward pass, on the stand-in {Path(python).parts[-3]}", figures
        )


def _compare_calls(title: str, figures: Figures) -> None:
    compare(title, turns.all_turns(figures), "µs", 1)
    for how in list(figures)[1:]:
        launches = turns.beside_torchrun(figures, how)
        added = [statistics.median(own - plain for own, plain in launch) for launch in launches]
        print(f"  {how:26} {spread(added, 'µs above the neighbouring turn', 1)}", flush=True)


def path_cost(scratch: Path) -> None:
    """The probes' CPU time in a step. Next to a whole step it would be lost in the noise, so it is taken alone."""
    for conditions in (40, 400, 4000):
        times: dict[str, list[float]] = {"without probes": [], "with probes": []}
        for _ in range(3):
            for switch, how in enumerate(times):
                argv = [*HANGPROOF, "run", "-n", "1", str(JOBS / "conditions.py"), str(conditions)]
                env = {**os.environ, "HANGPROOF_PATHS": str(switch)}
                said = subprocess.check_output(argv, cwd=scratch, env=env, stderr=subprocess.DEVNULL)
                times[how].append(float(said))
        compare(f"{conditions} conditions in a step of 50 ms", times, "ms", 3)


def training_step(scratch: Path) -> None:
    """A second torchrun shows what the method makes of no difference at all."""
    _compare_steps(scratch, ("torchrun", "torchrun again", "hangproof"), turns_in_a_launch=200)


def slower_steps(scratch: Path) -> None:
    """Within the first 1,024 steps, each of which `--compare-ranks` compares."""
    _compare_steps(scratch, ("torchrun", "hangproof", NO_COMPILER, COMPARING, "DETAIL"), turns_in_a_launch=40)


def _compare_steps(scratch: Path, ways: Sequence[str], turns_in_a_launch: int) -> None:
    """Means, as a median would leave out what happens only in some turns, such as the reading of ledgers."""
    turns.compile_recorder(scratch)
    job = Job("steps.py", 2, [str(_rows_for_a_step(scratch))])
    figures = turns.measure(scratch, job, ways, _STEP_LAUNCHES, turns_in_a_launch, warm_turns=10)
    compare("a DDP training step", turns.all_turns(figures), "ms")
    for how in ways[1:]:
        launches = turns.beside_torchrun(figures, how)
        ratios = [statistics.geometric_mean(own / plain for own, plain in launch) for launch in launches]
        mean, margin = (
            statistics.mean(ratios),
            _STUDENTS_T * statistics.stdev(ratios) / math.sqrt(len(ratios)),
        )
        print(f"  {how:26} {mean:.4f} ± {margin:.4f} times the neighbouring turn", flush=True)


def _rows_for_a_step(scratch: Path) -> int:
    """The batch size with which a step takes this machine 50 ms."""
    figures = turns.measure(
        scratch, Job("steps.py", 2, [str(_SOME_ROWS)]), ["torchrun"], launches=1, turns=50
    )
    return round(_SOME_ROWS * _STEP_MS / statistics.median(figures["torchrun"][0]))


def supervisor_cost(scratch: Path) -> None:
    """From the 12th second of that job on, when the supervisor has settled, in windows of 4 s."""
    for front in (["run"], ["watch", "--", *TORCHRUN, "--nproc-per-node=2"]):
        argv = [*HANGPROOF, *front, str(JOBS / "steps.py"), front[0], str(_SOME_ROWS)]
        env = {**os.environ, "HANGPROOF_COMPILED": "0"}  # the records are the same, and no build starts
        with subprocess.Popen(argv, cwd=scratch, env=env, stderr=subprocess.DEVNULL) as supervisor:
            time.sleep(12)
            shares = []
            for _ in range(ROUNDS):
                before = _cpu_seconds(supervisor.pid)
                time.sleep(4)
                shares.append((_cpu_seconds(supervisor.pid) - before) / 4 * 100)
            peak = Path(f"/proc/{supervisor.pid}/status").read_text().partition("VmHWM:")[2].split()[0]
            supervisor.terminate()
        print(f"the supervisor of `{front[0]}`")
        print(f"  {spread(shares, '%')}, {int(peak) / 1000:.0f} MB", flush=True)


def _cpu_seconds(pid: int) -> float:
    return (
        sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9
    )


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
