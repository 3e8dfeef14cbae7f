"""What a hunt says at its end."""

from __future__ import annotations

import shlex
from collections import Counter
from typing import Any

from hangproof.hunting.candidates import DISTURBANCES, Target
from hangproof.hunting.search import Coverage, Finding
from hangproof.model.job import DEFAULT_STALL, Command, Function, Job, Limits, Module, Script
from hangproof.model.verdict import Outcome
from hangproof.model.wording import count_of, join_words

_LISTED = 5
_NEEDS = {"disk-full": "checkpoint write", "short-data": "DataLoader", "terminate": "optimizer step"}


def replay(job: Job, finding: Finding, limits: Limits) -> list[str]:
    lines = [f"Replay it:\n  {command}"] if (command := replay_command(job, finding, limits)) else []
    return [*lines, f"Keep it as a test:\n{_test(job, finding, limits)}"]


def replay_command(job: Job, finding: Finding, limits: Limits) -> str:
    target = job.target
    if isinstance(target, Function):
        return ""
    options = [
        word for name, value in _options(job, finding, limits).items() for word in (f"--{name}", str(value))
    ]
    options += [word for spec in finding.specs for word in ("--fault", spec)]
    if isinstance(target, Command):
        return shlex.join(["hangproof", "watch", *options, "--", *target.words])
    program = ["-m", target.name] if isinstance(target, Module) else [target.path]
    return shlex.join(["hangproof", "run", "-n", str(job.nproc), *options, *program, *target.args])


def covered(coverage: Coverage, kinds: list[str]) -> list[str]:
    tried = Counter(target.kind for target in coverage.tried)
    sites = [f"{kind} at {count_of(count, 'site')}" for kind, count in tried.items()]
    lines = [f"Covered: {join_words(sites) or 'nothing'}."]
    untried = [_name(target) for target in coverage.targets if target not in coverage.tried]
    if untried:
        more = f", and {len(untried) - _LISTED} more" if len(untried) > _LISTED else ""
        lines.append(f"Not covered, for lack of time: {', '.join(untried[:_LISTED])}{more}. Raise --budget.")
    for kind in (kind for kind in kinds if all(target.kind != kind for target in coverage.targets)):
        lines.append(
            f"Not covered: {kind}, as the job has no {_NEEDS.get(kind, DISTURBANCES[kind][0][0] + ' point')}."
        )
    lines += [f"Broke the job once, and not again: {' '.join(specs)}" for specs in coverage.unconfirmed]
    return lines


def apart(job: Job, coverage: Coverage, limits: Limits) -> list[str]:
    lines = []
    for kind, finding in coverage.apart.items():
        lines.append(
            f"Apart, as it breaks most jobs (ask for it with --kind {kind}): {finding.verdict.summary}"
        )
        lines.append(f"  {replay_command(job, finding, limits) or finding.specs[0]}")
    return lines


def as_json(coverage: Coverage) -> dict[str, Any]:
    return {
        "covered": [_name(target) for target in coverage.tried],
        "not_covered": [_name(target) for target in coverage.targets if target not in coverage.tried],
        "clean_crashes": coverage.crashes,
        "apart": [
            {"faults": specs, "outcome": verdict.outcome, "cause": verdict.cause, "summary": verdict.summary}
            for specs, verdict in coverage.apart.values()
        ],
    }


def _name(target: Target) -> str:
    return f"{target.kind} at {target.place.point} ({target.place.where})"


def _options(job: Job, finding: Finding, limits: Limits) -> dict[str, object]:
    options: dict[str, object] = {"backend": job.backend, "start": job.start}
    if finding.verdict.outcome == Outcome.TIMEOUT:
        options["timeout"] = limits.timeout
    elif not finding.verdict.certain and (limits.stall != DEFAULT_STALL or job.is_watched):
        options["stall"] = limits.stall
    return {name: value for name, value in options.items() if value}


def _test(job: Job, finding: Finding, limits: Limits) -> str:
    target, nproc = job.target, job.nproc
    if isinstance(target, Script):
        call = f"run({target.path!r}, {nproc}" + (f", args={list(target.args)!r}" if target.args else "")
    elif isinstance(target, Function):
        call = f"run({target.qualname}, {nproc}, args=args"
    elif isinstance(target, Module):
        launch = ["torchrun", "--standalone", f"--nproc-per-node={nproc}", "-m", target.name, *target.args]
        call = f"watch({launch!r}"
    else:
        call = f"watch({list(target.words)!r}"
    options = _options(job, finding, limits)
    given = "".join(
        f", {name}={value!r}" for name, value in options.items() if name != "start" or "run(" in call
    )
    name = "_and_".join(dict.fromkeys(spec.partition(":")[0].replace("-", "_") for spec in finding.specs))
    return (
        "  import hangproof\n\n"
        f"  def test_survives_{name}():\n"
        f"      faults = {finding.specs!r}\n"
        f"      verdict = hangproof.{call}{given}, faults=faults, check=False)\n"
        '      assert verdict.outcome in ("pass", "crash"), verdict.report'
    )
