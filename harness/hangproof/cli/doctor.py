"""`hangproof doctor`."""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import json
import os
import platform
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from hangproof.launch import devices, environment
from hangproof.launch.devices import Inventory
from hangproof.model.errors import HangproofError
from hangproof.model.job import Job, Limits, Module
from hangproof.model.verdict import Outcome, Verdict
from hangproof.model.wording import count_of
from hangproof.rank.forkserver import protocol
from hangproof.runs.folder import RUN
from hangproof.session import live

if TYPE_CHECKING:
    from hangproof.cli.options import Commands

_NO_P2P, _NO_SHM = {"NCCL_P2P_DISABLE": "1"}, {"NCCL_SHM_DISABLE": "1"}
_NO_NETWORK = {"NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}
NCCL_REMEDIES = (_NO_P2P, _NO_NETWORK, _NO_P2P | _NO_SHM, _NO_P2P | _NO_SHM | _NO_NETWORK)
_GLOO_REMEDIES = ({"GLOO_SOCKET_IFNAME": "lo"},)
_FACTS = "facts.json"
_LITTLE_SHARED_MEMORY = 1 << 30
_DEFAULT_TIMEOUT = 60.0


class Check(NamedTuple):
    title: str
    job: Job
    remedies: tuple[Mapping[str, str], ...] = ()  # settings to try if it fails, the mildest first
    is_experiment: bool = False  # a healthy machine may fail it


def add_parser(commands: Commands) -> None:
    parser = commands.add_parser(
        "doctor",
        help="say what this machine can run",
        description="Say what this machine can run, and run a real all-reduce on each backend.",
    )
    parser.add_argument(
        "--timeout",
        type=float,
        default=_DEFAULT_TIMEOUT,
        metavar="S",
        help=f"give each all-reduce S seconds (default: {_DEFAULT_TIMEOUT:g})",
    )
    parser.add_argument(
        "--compile", action="store_true", help="first compile the faster recorder, which needs a C++ compiler"
    )
    parser.set_defaults(command=doctor)


def doctor(options: argparse.Namespace) -> int:
    limits = Limits(options.timeout, options.timeout)
    if (
        options.compile
        and subprocess.run(protocol.python_calling("hangproof.rank.record.native.build", "main()")).returncode
    ):
        return 2
    found = devices.ask_torch(environment.outside_any_watch({}))
    for name, text in _facts(found):
        _say(name, text)
    if found.problem:
        raise HangproofError(found.problem)
    with tempfile.TemporaryDirectory(prefix="hangproof-doctor-") as scratch:
        checks = _checks(found, limits, Path(scratch))
        healthy = [examine(check) or check.is_experiment for check in checks]
        if len(found.gpus) < 2 or "nccl" not in found.backends:
            _say("all-reduce", f"NCCL between GPUs: not run. {devices.nccl_shortfall(2)}")
        for name, text in _observed(Path(scratch)):
            _say(name, text)
    return 0 if healthy and all(healthy) else 1


def examine(check: Check) -> bool:
    """Run it, and say how it went. If it fails, say which setting helps."""
    verdict = _run(check.job)
    if verdict.outcome == Outcome.PASS:
        _say("all-reduce", f"{check.title}: ok")
        return True
    _say("all-reduce", f"{check.title}: {'does not work' if check.is_experiment else 'FAILED'}")
    _say("", verdict.summary)
    for remedy in check.remedies:
        if all(os.environ.get(name) == value for name, value in remedy.items()):
            continue
        setting = " ".join(f"{name}={value}" for name, value in remedy.items())
        if _run(replace(check.job, env={**check.job.env, **remedy})).outcome == Outcome.PASS:
            _say("", f"{setting} helped: with that it works. Set it for your jobs on this machine")
            return False
        _say("", f"{setting} did not help")
    return False


def _run(job: Job) -> Verdict:
    result = live.run(job, job.cwd / "runs", echo=False, reused=False)
    if result.signal:
        raise KeyboardInterrupt if result.signal == signal.SIGINT else SystemExit(128 + result.signal)
    return result.verdict


def _checks(found: Inventory, limits: Limits, scratch: Path) -> Iterator[Check]:
    def job(backend: str, nproc: int, device: str) -> Job:
        target = Module("hangproof.rank.checkup", (backend, device, _FACTS))
        return Job(target, nproc, start="fork", limits=limits, cwd=scratch)

    gpus = len(found.gpus)
    if "gloo" in found.backends:
        yield Check("gloo, 2 ranks, CPU", job("gloo", 2, "cpu"), _GLOO_REMEDIES)
        if gpus:
            yield Check("gloo, 2 ranks, CUDA tensors on one GPU", job("gloo", 2, "cuda:0"), _GLOO_REMEDIES)
    if "nccl" in found.backends and gpus:
        yield Check("NCCL, 1 rank", job("nccl", 1, "cuda:0"), (_NO_NETWORK,))
        if gpus > 1:
            yield Check(f"NCCL, {gpus} ranks, a GPU each", job("nccl", gpus, "cuda:{rank}"), NCCL_REMEDIES)
        else:
            title = "NCCL, 2 ranks on one GPU, each with its own NCCL_HOSTID (unsupported by NCCL)"
            yield Check(title, job("nccl", 2, "cuda:0"), is_experiment=True)


def _facts(found: Inventory) -> Iterator[tuple[str, str]]:
    versions = {"Python": platform.python_version(), **found.versions}
    for package in ("hangproof", "pytorch-lightning", "lightning", "pytest"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    yield "versions", ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    if found.problem:
        return
    yield "backends", ", ".join(found.backends) or "none: this torch was built without torch.distributed"
    limited = (
        f", with {devices.VISIBLE}={os.environ[devices.VISIBLE]}" if devices.VISIBLE in os.environ else ""
    )
    cpu_only = "" if found.gpus or found.versions.get("CUDA") else "; this torch was built without CUDA"
    yield "GPUs", f"{len(found.gpus)} found{limited}{cpu_only}"
    for index, gpu in enumerate(found.gpus):
        yield "", f"cuda:{index}  {gpu.name}, {gpu.memory / 2**30:.0f} GiB, {gpu.identity}"
    yield "CPUs", count_of(len(os.sched_getaffinity(0)), "core")
    yield "shared memory", _shared_memory()


def _shared_memory() -> str:
    try:
        total, _, free = shutil.disk_usage("/dev/shm")
    except OSError as error:
        return f"none: /dev/shm: {error.strerror}. NCCL and DataLoader workers need it"
    advice = ". NCCL and DataLoader workers may need more: give a container --shm-size=1g"
    return f"{free >> 20} MiB free of {total >> 20} MiB in /dev/shm{advice * (total < _LITTLE_SHARED_MEMORY)}"


def _observed(scratch: Path) -> Iterator[tuple[str, str]]:
    """What the jobs showed of this machine."""
    for file in sorted(scratch.glob(f"runs/*/{RUN}"))[:1]:
        forked = json.loads(file.read_text())["start"] == "fork"
        spawned = "spawn: importing torch starts CUDA here, which a forked rank could not use"
        yield "ranks start by", "fork; spawn for scripts that forking could change" if forked else spawned
    if (scratch / _FACTS).exists():
        facts = json.loads((scratch / _FACTS).read_text())
        interface = facts["interface"]
        yield (
            "recorder",
            "compiled"
            if facts["compiled"]
            else "in Python; `hangproof doctor --compile` builds a faster one",
        )
        advice = ". Other machines cannot reach that: for several nodes, set GLOO_SOCKET_IFNAME"
        yield "gloo uses", f"{interface or 'an unknown interface'}{advice * interface.startswith('lo ')}"


def _say(name: str, text: str) -> None:
    print(f"{name:16}{text}", flush=True)
