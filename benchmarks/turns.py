"""Run jobs side by side, in turns. The machine's speed drifts by more than what is measured."""

from __future__ import annotations

import contextlib
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TextIO

from benchmarks.common import HANGPROOF, JOBS, ROUNDS, TORCHRUN, quietly

COMPARING = "hangproof --compare-ranks"
NO_COMPILER = "hangproof, no compiler"
_START_SECONDS = 120

Figures = dict[str, list[list[float]]]  # by the way of launching, then by launch and by turn


class Job(NamedTuple):
    """A script in jobs/. For each line on the pipe `go-RANK`, it writes a figure to `done-RANK`."""

    script: str
    nproc: int
    arguments: Sequence[str] = ()  # they follow the way of launching
    python: str = sys.executable


def compile_recorder(scratch: Path, python: str = sys.executable) -> None:
    quietly([python, *HANGPROOF[1:], "doctor", "--compile"], scratch, env=_with_cache(scratch))


def measure(
    scratch: Path, job: Job, ways: Sequence[str], launches: int = ROUNDS, turns: int = 12, warm_turns: int = 2
) -> Figures:
    """Launch the job in each way, and let each have one turn in each round, in a random order."""
    figures: Figures = {how: [] for how in ways}
    order = random.Random(0)
    for _ in range(launches):  # two processes of one kind differ a little, too
        with contextlib.ExitStack() as jobs:
            takers = {how: jobs.enter_context(_taking_turns(scratch, job, how)) for how in ways}
            rounds = [
                {how: takers[how]() for how in order.sample(ways, len(ways))}
                for _ in range(warm_turns + turns)
            ]
        for how in ways:
            figures[how].append([each[how] for each in rounds[warm_turns:]])
    return figures


def all_turns(figures: Figures) -> dict[str, list[float]]:
    return {how: [figure for launch in launches for figure in launch] for how, launches in figures.items()}


def beside_torchrun(figures: Figures, how: str) -> list[list[tuple[float, float]]]:
    """For each launch, each turn's figure with that of torchrun in the same round."""
    launches = zip(figures[how], figures["torchrun"], strict=True)
    return [list(zip(own, plain, strict=True)) for own, plain in launches]


def _with_cache(scratch: Path) -> dict[str, str]:
    return {**os.environ, "HANGPROOF_CACHE": str(scratch)}


def _launch(scratch: Path, job: Job, how: str) -> tuple[list[str], dict[str, str]]:
    launcher = [*TORCHRUN, f"--nproc-per-node={job.nproc}"]
    launcher = [*HANGPROOF, "run", f"-n{job.nproc}"] if how.startswith("hangproof") else launcher
    launcher += ["--compare-ranks"] if how == COMPARING else []
    env = {
        **_with_cache(scratch),
        "TORCH_DISTRIBUTED_DEBUG": "DETAIL" if how == "DETAIL" else "OFF",
        "HANGPROOF_COMPILED": str(int(how in ("hangproof", COMPARING))),
    }
    return [job.python, *launcher[1:], str(JOBS / job.script), how, *job.arguments], env


@contextlib.contextmanager
def _showing_errors(path: Path) -> Iterator[TextIO]:
    """A file for a job's stderr, which is shown only if the measurement fails."""
    with path.open("w") as file:
        try:
            yield file
        except Exception:
            print(path.read_text()[-3000:], file=sys.stderr)
            raise


@contextlib.contextmanager
def _taking_turns(scratch: Path, job: Job, how: str) -> Iterator[Callable[[], float]]:
    """The launcher runs only in its job's turn, so that no other job pays for it."""
    folder, ranks = Path(tempfile.mkdtemp(dir=scratch)), range(job.nproc)
    for name in ("go-0", "go-1", "done-0", "done-1"):
        os.mkfifo(folder / name)
    argv, env = _launch(scratch, job, how)
    with (
        _showing_errors(folder / "stderr") as stderr,
        subprocess.Popen(argv, cwd=folder, env=env, stderr=stderr) as launcher,
        contextlib.ExitStack() as pipes,
    ):
        pipes.callback(launcher.send_signal, signal.SIGCONT)
        signal.alarm(_START_SECONDS)  # opening a pipe would wait for ever for a job that has crashed
        go = [pipes.enter_context(open(folder / f"go-{rank}", "w", buffering=1)) for rank in ranks]
        done = [pipes.enter_context(open(folder / f"done-{rank}")) for rank in ranks]
        signal.alarm(0)

        def take() -> float:
            launcher.send_signal(signal.SIGCONT)
            for pipe in go:
                pipe.write("\n")
            figure = statistics.mean(float(pipe.readline()) for pipe in done)
            launcher.send_signal(signal.SIGSTOP)
            return figure

        yield take
