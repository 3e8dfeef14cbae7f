"""Run an all-reduce on each backend, and where one fails, look for a setting that helps."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from hangproof.doctor import machine
from hangproof.launch import devices, environment
from hangproof.model.doctor import AllReduce, Finding, NcclNotRun, RankFacts, Remedy, StartMethod
from hangproof.model.errors import HangproofError
from hangproof.model.job import Job, Limits, Module
from hangproof.model.verdict import Outcome
from hangproof.rank.forkserver import protocol
from hangproof.runs.folder import RUN
from hangproof.session import live

_NO_P2P, _NO_SHM = {"NCCL_P2P_DISABLE": "1"}, {"NCCL_SHM_DISABLE": "1"}
_NO_NETWORK = {"NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}
NCCL_REMEDIES = (_NO_P2P, _NO_NETWORK, _NO_P2P | _NO_SHM, _NO_P2P | _NO_SHM | _NO_NETWORK)
_GLOO_REMEDIES = ({"GLOO_SOCKET_IFNAME": "lo"},)
_FACTS, _RECORDER = "facts.json", "recorder.txt"


class Check(NamedTuple):
    title: str
    job: Job
    remedies: tuple[Mapping[str, str], ...] = ()  # settings to try if it fails, the mildest first
    is_experiment: bool = False  # a healthy machine may fail it


def compile_recorder() -> bool:
    """Build the faster recorder, and return whether that worked. The build prints for itself."""
    command = protocol.python_calling("hangproof.rank.record.native.build", "main()")
    return subprocess.run(command).returncode == 0


def examine_machine(limits: Limits, show: Callable[[Finding], None]) -> bool:
    """Show each finding as soon as it is known, and return whether the machine can run jobs."""
    found = devices.ask_torch(environment.outside_any_watch({}))
    show(machine.software(found))
    if found.problem:
        raise HangproofError(found.problem)
    show(machine.hardware(found))
    show(machine.shared_memory())
    with tempfile.TemporaryDirectory(prefix="hangproof-doctor-") as name:
        scratch = Path(name)
        healthy = [run(check, show) or check.is_experiment for check in _checks(found, limits, scratch)]
        if len(found.gpus) < 2 or "nccl" not in found.backends:
            show(NcclNotRun(devices.shortfall(2, "nccl")))
        if first_run := min(scratch.glob(f"runs/*/{RUN}"), default=None):
            show(StartMethod(forks=json.loads(first_run.read_text())["start"] == "fork"))
        if (scratch / _FACTS).exists():
            facts = json.loads((scratch / _FACTS).read_text())
            show(RankFacts(**facts, recorder_problem=(scratch / _RECORDER).read_text()))
    return bool(healthy) and all(healthy)


def run(check: Check, show: Callable[[Finding], None]) -> bool:
    """Return whether the check passes. If it does not, try its remedies until one helps."""
    failure = _failure_of(check.job)
    show(AllReduce(check.title, failure, check.is_experiment))
    if failure is None:
        return True
    for setting in check.remedies:
        if all(os.environ.get(name) == value for name, value in setting.items()):
            continue
        helped = _failure_of(replace(check.job, env={**check.job.env, **setting})) is None
        show(Remedy(setting, helped))
        if helped:
            break
    return False


def _failure_of(job: Job) -> str | None:
    ran = live.run(job, job.cwd / "runs", echo=False, reused=False, build_recorder=False)
    if ran.signal:
        sys.exit(128 + ran.signal)
    return None if ran.verdict.outcome == Outcome.PASS else ran.verdict.summary


def _checks(found: devices.Inventory, limits: Limits, scratch: Path) -> Iterator[Check]:
    def job(backend: str, nproc: int, device: str) -> Job:
        target = Module("hangproof.doctor.in_rank", (backend, device, _FACTS, _RECORDER))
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
