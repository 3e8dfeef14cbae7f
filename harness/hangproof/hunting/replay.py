"""The command and the test that replay what a hunt has found."""

from __future__ import annotations

import shlex

from hangproof.hunting.search import Hit
from hangproof.model.job import DEFAULT_STALL, Command, Function, Job, Limits, Module, Script
from hangproof.model.verdict import Outcome


def command(job: Job, hit: Hit, limits: Limits) -> str:
    """Empty for a function, which no command can name."""
    target = job.target
    if isinstance(target, Function):
        return ""
    options = [
        word for name, value in _options(job, hit, limits).items() for word in (f"--{name}", str(value))
    ]
    options += [word for spec in hit.specs for word in ("--fault", spec)]
    if isinstance(target, Command):
        return shlex.join(["hangproof", "watch", *options, "--", *target.words])
    return shlex.join(["hangproof", "run", "-n", str(job.nproc), *options, *target.words])


def _options(job: Job, hit: Hit, limits: Limits) -> dict[str, object]:
    options: dict[str, object] = {"backend": job.backend, "start": job.start}
    if hit.result.verdict.outcome == Outcome.TIMEOUT:
        options["timeout"] = limits.timeout
    elif not hit.result.verdict.certain and (limits.stall != DEFAULT_STALL or job.is_watched):
        options["stall"] = limits.stall
    return {name: value for name, value in options.items() if value}


def test(job: Job, hit: Hit, limits: Limits) -> str:
    target, nproc = job.target, job.nproc
    if isinstance(target, Script):
        call = f"run({target.path!r}, {nproc}" + (f", args={list(target.args)!r}" if target.args else "")
    elif isinstance(target, Function):
        call = f"run({target.qualname}, {nproc}, args=args"
    elif isinstance(target, Module):
        launch = ["torchrun", "--standalone", f"--nproc-per-node={nproc}", *target.words]
        call = f"watch({launch!r}"
    else:
        call = f"watch({list(target.words)!r}"
    options = _options(job, hit, limits)
    given = "".join(
        f", {name}={value!r}" for name, value in options.items() if name != "start" or "run(" in call
    )
    name = "_and_".join(dict.fromkeys(spec.partition(":")[0].replace("-", "_") for spec in hit.specs))
    return (
        "import hangproof\n\n"
        f"def test_survives_{name}():\n"
        f"    faults = {hit.specs!r}\n"
        f"    verdict = hangproof.{call}{given}, faults=faults, check=False)\n"
        '    assert verdict.outcome in ("pass", "crash"), verdict.report'
    )
