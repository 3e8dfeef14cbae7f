"""For how many of the catalogue's bugs the user is shown the line to blame."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import TORCHRUN
from hangproof.model.job import Job, Limits, Script
from hangproof.session import live
from hangproof_repros.catalogue import SCENARIOS, Scenario

_LIMIT = 60
# torch says nothing until its timeout, so that is cut from 30 minutes to 8 s, whatever the job asks for.
# DETAIL makes DDP's logger segfault in torch 2.13, so that is switched off. The checks of each call stay on.
_SITECUSTOMIZE = """
import os
if "RANK" in os.environ:
    import datetime, torch.distributed as dist
    def shortened(original):
        return lambda *args, **kwargs: original(*args, **{**kwargs, "timeout": datetime.timedelta(seconds=8)})
    dist.init_process_group, dist.new_group = shortened(dist.init_process_group), shortened(dist.new_group)
    from torch.nn.parallel import DistributedDataParallel as DDP
    def without_logger(*args, build=DDP.__init__, **kwargs):
        dist.set_debug_level(dist.DebugLevel.OFF)
        build(*args, **kwargs)
    if dist.get_debug_level() == dist.DebugLevel.DETAIL:
        DDP.__init__, dist.Logger.set_construction_data_and_log = without_logger, lambda *_: None
"""


def culprit_lines(scratch: Path) -> None:
    """The peers get credit for the line anywhere in any rank's traceback; hangproof, only for naming it first."""
    (scratch / "sitecustomize.py").write_text(_SITECUSTOMIZE)
    bugs = [
        scenario
        for scenario in SCENARIOS
        if scenario.cause and not (scenario.needs_comparing or scenario.unavailable())
    ]
    print(f"bugs, of {len(bugs)}, whose line is shown")
    for name, level in (("plain torch", "OFF"), ("DETAIL", "DETAIL")):
        with ThreadPoolExecutor(2) as pool:
            shown = list(pool.map(_torch_shows, bugs, [level] * len(bugs), [scratch] * len(bugs)))
        _print(name, bugs, shown)
    _print("hangproof", bugs, [_named(bug, scratch) for bug in bugs])


def _print(name: str, bugs: list[Scenario], shown: list[bool]) -> None:
    missed = ", ".join(bug.name for bug, found in zip(bugs, shown, strict=True) if not found)
    print(f"  {name:26} {sum(shown)}{f'; not {missed}' if missed else ''}", flush=True)


def _torch_shows(bug: Scenario, level: str, scratch: Path) -> bool:
    env = {**os.environ, "PYTHONPATH": str(scratch), "TORCH_DISTRIBUTED_DEBUG": level}
    argv, cwd = [*TORCHRUN, "--nproc-per-node=2", str(bug.script)], tempfile.mkdtemp(dir=scratch)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(argv, cwd=cwd, env=env, stdout=log, stderr=log) as launcher:
            try:
                launcher.wait(_LIMIT)
            except subprocess.TimeoutExpired:
                print(f"  ({bug.name} was ended after {_LIMIT} s)", file=sys.stderr)
                launcher.terminate()
        log.seek(0)
        return f'{bug.script.name}", line {bug.line},' in log.read()


def _named(bug: Scenario, scratch: Path) -> bool:
    cwd = Path(tempfile.mkdtemp(dir=scratch))
    job = Job(Script(str(bug.script), ()), 2, limits=Limits(_LIMIT, bug.stall(False, "gloo")), cwd=cwd)
    verdict = live.run(job, echo=False).verdict
    return [(site.file, site.line) for site in verdict.sites[:1]] == [(str(bug.script), bug.line)]
