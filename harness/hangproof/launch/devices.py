"""Find the GPUs without starting CUDA, or importing torch, in this process."""

from __future__ import annotations

import glob
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from typing import NamedTuple

from hangproof.launch import environment
from hangproof.rank.forkserver import protocol

VISIBLE = "CUDA_VISIBLE_DEVICES"
_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/dev/kfd", "/dev/dxg")
_DECIDING_VARIABLES = (VISIBLE, "CUDA_DEVICE_ORDER", "PYTHONPATH", "LD_LIBRARY_PATH")
_ANSWER_SECONDS = 120


class Gpu(NamedTuple):
    entry: str  # what stands for it in CUDA_VISIBLE_DEVICES
    identity: str  # the same in every process, whichever GPUs that can see
    name: str
    memory: int


class Inventory(NamedTuple):
    gpus: tuple[Gpu, ...] = ()
    backends: tuple[str, ...] = ()
    versions: Mapping[str, str | None] = {}
    problem: str = ""  # why torch could not be asked


_known: dict[tuple[str | None, ...], Inventory] = {}


def shortfall(
    needed: int, backend: str | None, env: Mapping[str, str] | None = None, python: str = sys.executable
) -> str | None:
    """Why this machine cannot give a job that many GPUs, if it cannot."""
    found = visible(env, python) if needed else Inventory()
    lacks_nccl = bool(found.gpus) and backend == "nccl" and backend not in found.backends
    if len(found.gpus) >= needed and not lacks_nccl:
        return None
    why = found.problem or ("this torch was built without NCCL" if lacks_nccl else "")
    if found.versions and not found.gpus:
        why = "torch cannot use this machine's GPUs; see `hangproof doctor`"
    need = "NCCL needs a GPU for each rank" if backend == "nccl" else "CUDA tensors need a GPU"
    return f"{need}: {needed} needed, {len(found.gpus)} found{f' ({why})' if why else ''}"


def visible(added: Mapping[str, str] | None = None, python: str = sys.executable) -> Inventory:
    """Empty, and at once, where there can be no GPU."""
    env = environment.outside_any_watch(added or {})
    has_driver = any(map(glob.glob, _DEVICE_FILES)) or shutil.which("nvidia-smi", path=env.get("PATH"))
    return ask_torch(env, python) if has_driver and env.get(VISIBLE) not in ("", "-1") else Inventory()


def ask_torch(env: Mapping[str, str], python: str = sys.executable) -> Inventory:
    key = (python, *map(env.get, _DECIDING_VARIABLES))
    if key not in _known:
        _known[key] = _ask(env, python)
    return _known[key]


def _ask(env: Mapping[str, str], python: str) -> Inventory:
    command = protocol.python_calling("hangproof.rank.inventory", "main()", python)
    try:
        answer = subprocess.run(
            command, env=env, stdin=subprocess.DEVNULL, capture_output=True, timeout=_ANSWER_SECONDS
        )
    except subprocess.TimeoutExpired:
        return Inventory(problem=f"torch did not list the GPUs within {_ANSWER_SECONDS} s")
    lines = [line for line in answer.stdout.splitlines() if line.startswith(b'{"versions"')]
    if not lines:
        said = answer.stderr.decode(errors="replace").strip().rpartition(os.linesep)[2]
        return Inventory(problem=f"torch could not list the GPUs: {said or f'status {answer.returncode}'}")
    found = json.loads(lines[-1])
    entries = env[VISIBLE].split(",") if VISIBLE in env else map(str, range(len(found["gpus"])))
    gpus = tuple(
        Gpu(entry.strip(), entry.strip() if "MIG-" in entry or not uuid else uuid, name, memory)
        for entry, (uuid, name, memory) in zip(entries, found["gpus"], strict=False)
    )
    return Inventory(gpus, tuple(found["backends"]), found["versions"])
