"""What a job pays for being recorded and supervised."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.common import HANGPROOF, JOBS, ROUNDS, TORCHRUN, compare, quietly, spread

LONG_CALLS = 2_000_000
_WARM_TURNS, _TURNS = 2, 12
_START_SECONDS = 120
_OURS = ("hangproof, no compiler", "hangproof")
_COMPARING = "hangproof --compare-ranks"
_STAND_IN = Path(sys.prefix, "stand-in")


def _with_cache(scratch: Path) -> dict[str, str]:
    return {**os.environ, "HANGPROOF_CACHE": str(scratch)}


def _compile(scratch: Path, python: str = sys.executable) -> None:
    quietly([python, *HANGPROOF[1:], "doctor", "--compile"], scratch, env=_with_cache(scratch))


def _launch(scratch: Path, script: str, nproc: int, how: str) -> tuple[list[str], dict[str, str]]:
    launcher = [*TORCHRUN, f"--nproc-per-node={nproc}"]
    launcher = [*HANGPROOF, "run", f"-n{nproc}"] if how.startswith("hangproof") else launcher
    launcher += ["--compare-ranks"] if how == _COMPARING else []
    env = {
        **_with_cache(scratch),
        "TORCH_DISTRIBUTED_DEBUG": "DETAIL" if how == "DETAIL" else "OFF",
        "HANGPROOF_COMPILED": str(int(how in ("hangproof", _COMPARING))),
    }
    return [*launcher, str(JOBS / script), how], env


def recording_cost(scratch: Path) -> None:
    """The calling thread's CPU time per all_reduce."""
    _compile(scratch)
    for nproc in (1, 2):
        ways = ("torchrun", "an empty kernel", "DETAIL", *_OURS)
        _compare_calls(
            f"CPU per collective, {nproc} rank(s)", _in_turns(scratch, "collectives.py", nproc, ways)
        )


def backward_cost(scratch: Path) -> None:
    """The same on autograd's device thread, with NCCL, on each release that `make stand-in` has built."""
    pythons = sorted(str(path.parent / "bin/python") for path in _STAND_IN.glob("*/built"))
    if not pythons:
        print("the CPU per collective in a backward pass needs `make stand-in`")
    for python in pythons:
        _compile(scratch, python)
        times = _in_turns(scratch, "backward.py", 1, ("torchrun", "DETAIL", *_OURS), python)
        _compare_calls(
            f"CPU per collective in a backward pass, on the stand-in {Path(python).parts[-3]}", times
        )


def _compare_calls(title: str, times: Mapping[str, list[float]]) -> None:
    compare(title, times, "µs", 1)
    for how in list(times)[1:]:
        added = _by_launch([ours - plain for ours, plain in zip(times[how], times["torchrun"], strict=True)])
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
    _compile(scratch)
    times = _in_turns(scratch, "steps.py", 2, ("torchrun", "DETAIL", *_OURS))
    compare("a DDP training step", times, "ms")
    _print_ratios(times)


def comparing_cost(scratch: Path) -> None:
    """Within the first 1,024 steps, each of which is compared."""
    _compile(scratch)
    times = _in_turns(scratch, "steps.py", 2, ("torchrun", "hangproof", _COMPARING))
    compare("a DDP training step under --compare-ranks", times, "ms")
    _print_ratios(times)


def _print_ratios(times: Mapping[str, list[float]]) -> None:
    for how in list(times)[1:]:
        ratios = _by_launch([ours / plain for ours, plain in zip(times[how], times["torchrun"], strict=True)])
        print(f"  {how:26} {spread(ratios, 'times the neighbouring turn', 3)}", flush=True)


def _in_turns(
    scratch: Path,
    script: str,
    nproc: int,
    ways: Sequence[str],
    python: str = sys.executable,
) -> dict[str, list[float]]:
    """The machine's speed drifts by more than what is measured, so the jobs run side by side and take turns."""
    times: dict[str, list[float]] = {how: [] for how in ways}
    for _ in range(ROUNDS):  # two processes of one kind differ a little, too
        with contextlib.ExitStack() as jobs:
            takers = [
                (how, jobs.enter_context(_taking_turns(scratch, script, nproc, how, python))) for how in ways
            ]
            for turn in range(_WARM_TURNS + _TURNS):
                first = turn % len(takers)
                for how, take in takers[first:] + takers[:first]:
                    figure = take()
                    if turn >= _WARM_TURNS:
                        times[how].append(figure)
    return times


def _by_launch(by_turn: list[float]) -> list[float]:
    return [statistics.median(by_turn[at : at + _TURNS]) for at in range(0, len(by_turn), _TURNS)]


@contextlib.contextmanager
def _taking_turns(
    scratch: Path, script: str, nproc: int, how: str, python: str
) -> Iterator[Callable[[], float]]:
    """The launcher runs only in its job's turn, so that no other job pays for it."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for name in ("go-0", "go-1", "done-0", "done-1"):
        os.mkfifo(folder / name)
    argv, env = _launch(scratch, script, nproc, how)
    with (
        subprocess.Popen([python, *argv[1:]], cwd=folder, env=env, stderr=subprocess.DEVNULL) as launcher,
        contextlib.ExitStack() as pipes,
    ):
        pipes.callback(launcher.send_signal, signal.SIGCONT)
        signal.alarm(_START_SECONDS)  # opening a pipe would wait for ever for a job that has crashed
        go = [pipes.enter_context(open(folder / f"go-{rank}", "w", buffering=1)) for rank in range(nproc)]
        done = [pipes.enter_context(open(folder / f"done-{rank}")) for rank in range(nproc)]
        signal.alarm(0)

        def take() -> float:
            launcher.send_signal(signal.SIGCONT)
            for pipe in go:
                pipe.write("\n")
            figure = statistics.mean(float(pipe.readline()) for pipe in done)
            launcher.send_signal(signal.SIGSTOP)
            return figure

        yield take


def supervisor_cost(scratch: Path) -> None:
    """From the 12th second of that job on, when the supervisor has settled, in windows of 4 s."""
    for front in (["run"], ["watch", "--", *TORCHRUN, "--nproc-per-node=2"]):
        argv = [*HANGPROOF, *front, str(JOBS / "steps.py")]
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
