"""How long it takes to start a job, and to hear of its hang."""

from __future__ import annotations

import itertools
import json
import shutil
import statistics
import subprocess
import sys
import time
import xml.etree.ElementTree as ElementTree
from pathlib import Path

from torch.distributed.constants import default_pg_timeout

import hangproof
from benchmarks.common import HANGPROOF, JOBS, ROUNDS, TORCHRUN, compare, quietly, spread, timed


def further_tests(scratch: Path) -> None:
    """The time of each two-rank test after the first, as pytest reports it, in alternating runs."""
    files = {
        "MultiProcessTestCase": "under_multi_process_test_case",
        "MultiProcContinuousTest": "under_multi_proc_continuous_test",
        "hangproof": "under_ranks",
    }
    seconds: dict[str, list[float]] = {name: [] for name in files}
    for _ in range(ROUNDS):
        for name, file in files.items():
            seconds[name] += _test_times(shutil.copy(JOBS / f"{file}.py", scratch), scratch)[1:-1]
    compare("each further two-rank test", seconds, "s", 3)


def real_imports(scratch: Path) -> None:
    """The same tests in a module that imports more than torch, in alternating runs."""
    imports = {
        "torch alone": "",
        "torchmetrics": "import torchmetrics",
        "Lightning": "import pytorch_lightning",
        "Transformers": "from transformers import AutoModelForCausalLM, AutoTokenizer, BertModel, Trainer",
    }
    runs: dict[str, list[list[float]]] = {name: [] for name in imports}
    for _ in range(ROUNDS):
        for name, statement in imports.items():
            tests = scratch / f"test_{name.split()[0]}.py"
            tests.write_text(f"{statement}\n{(JOBS / 'under_ranks.py').read_text()}")
            runs[name].append(_test_times(tests, scratch))
    further = {name: [time for run in own for time in run[1:-1]] for name, own in runs.items()}
    compare("each further two-rank test, by its module's imports", further, "s", 3)
    compare("the first test", {name: [run[0] for run in own] for name, own in runs.items()}, "s", 1)


def _test_times(tests: object, scratch: Path) -> list[float]:
    quietly([sys.executable, "-m", "pytest", "--junitxml=times.xml", tests], scratch)
    return [float(case.attrib["time"]) for case in ElementTree.parse(scratch / "times.xml").iter("testcase")]


def cold_run(scratch: Path) -> None:
    """The whole command, in alternating runs."""
    for script in ("one_sum.py", "training.py"):
        launchers = {"torchrun": [*TORCHRUN, "--nproc-per-node=2"], "hangproof run": [*HANGPROOF, "run"]}
        seconds: dict[str, list[float]] = {name: [] for name in launchers}
        for _ in range(ROUNDS):
            for name, argv in launchers.items():
                seconds[name].append(timed([*argv, JOBS / script], scratch))
        compare(f"one cold run of {script}", seconds, "s")


def verdict_delay(scratch: Path) -> None:
    """From the last rank's blocking call until `run` has returned or the command has exited, with no process left."""
    from torch.testing._internal.common_distributed import TIMEOUT_DEFAULT

    def by_api(*args: str) -> None:
        hangproof.run(JOBS / "hang.py", args=args, cwd=scratch, out=scratch / "runs", expect="hang")

    def by_command(*args: str) -> None:
        done = subprocess.run([*HANGPROOF, "run", JOBS / "hang.py", *args], cwd=scratch, capture_output=True)
        if b"HANG (certain)" not in done.stderr:
            raise SystemExit(f"the hang was not found:\n{done.stderr.decode()[-3000:]}")

    timeouts = {"gloo": default_pg_timeout.total_seconds(), "MultiProcessTestCase": TIMEOUT_DEFAULT}
    print("last rank blocked to verdict")
    ways = [
        ("the API", by_api, 0.0),
        ("the command", by_command, 0.0),
        ("the command, late", by_command, 2.5),
    ]
    for (name, run, seconds), kind in itertools.product(ways, ("mismatch", "cycle")):
        delays = []
        for turn in range(2 * ROUNDS):
            run(kind, str(seconds + turn * 0.011))  # so that it falls at each point between two polls
            delays.append(time.time() - max(float(path.read_text()) for path in scratch.glob("blocked-*")))
        middle = statistics.median(delays)
        ratios = ", ".join(
            f"1/{limit / middle:,.0f} of {peer}'s {limit:g} s" for peer, limit in timeouts.items()
        )
        print(f"  {f'{kind}, {name}':28}", spread(delays, "s", 3), ratios, flush=True)


def hunt_rate(scratch: Path) -> None:
    """Trials per second over a whole hunt, its start included, beside launches of the same job by torchrun."""
    script = JOBS / "training.py"
    launches = [timed([*TORCHRUN, "--nproc-per-node=2", script], scratch) for _ in range(ROUNDS)]
    start = time.monotonic()
    hangproof.hunt(script, seed=0, cwd=scratch, out=scratch / "runs")
    trials = json.loads((scratch / "runs/report.json").read_text())["hunt"]["trials"]
    rate, theirs = trials / (time.monotonic() - start), 1 / statistics.median(launches)
    print("runs of a small DDP job per second")
    print(f"  hangproof hunt         {rate:.2f} ({trials} trials)")
    print(f"  torchrun               {theirs:.3f}, each taking", spread(launches, "s"))
    print(f"  ratio                  {rate / theirs:.1f}")
