"""The environment of a rank: what torchrun would give it."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

from hangproof.model import faults
from hangproof.model.errors import UsageError
from hangproof.model.job import Job
from hangproof.rank import variables, watched

BACKEND = "HANGPROOF_BACKEND"
HASH_SEEDS = "HANGPROOF_HASH_SEEDS"
MARK = "HANGPROOF_JOB"
LOOPBACK = "127.0.0.1"
# What differs between the jobs that a warm fork server runs.
OF_ONE_JOB = frozenset(
    {
        *("MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"),
        *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"),
        *(BACKEND, MARK, faults.VARIABLE, variables.COMPARE),
    }
)

# Read by native code, or from a copy of the environment, where we cannot see it happen.
_READ_NATIVELY = tuple(
    "LD_ PYTHON MALLOC_ GLIBC_ LANG LC_ TZ OMP_ GOMP_ KMP_ MKL OPENBLAS_ GOTO_ NPY_ DNNL_ ONEDNN_ ATEN_ "
    f"TORCH PYTORCH C10_ CAFFE2_ GLOG_ KINETO_ CUDA_ CUBLAS_ CUDNN_ NVIDIA_ HIP_ ROCR_ FSSPEC_ "
    f"{HASH_SEEDS} {variables.OVERLAY}".split()
)


def outside_any_watch(added: Mapping[str, str]) -> dict[str, str]:
    """Ours, with these added. If we are being watched ourselves, the new job is not part of that."""
    env = {
        name: value
        for name, value in os.environ.items()
        if name not in (BACKEND, faults.VARIABLE, variables.COMPARE, *watched.OWN_VARIABLES)
    }
    if "PYTHONPATH" in env:
        kept = [entry for entry in env["PYTHONPATH"].split(os.pathsep) if entry != watched.HOOK_FOLDER]
        env["PYTHONPATH"] = os.pathsep.join(kept)
    return env | dict(added)


def for_watch(own: Mapping[str, str], job: Job, ledgers: str, mark: str) -> dict[str, str]:
    path = os.pathsep.join(filter(None, [watched.HOOK_FOLDER, own.get("PYTHONPATH")]))
    return {
        **own,
        **_asked_for(job),
        variables.WATCH: ledgers,
        MARK: mark,
        "PYTHONPATH": path,
    }


def _asked_for(job: Job) -> dict[str, str]:
    specs = json.dumps([fault.spec for fault in job.faults]) if job.faults else None
    asked = {
        BACKEND: job.backend,
        faults.VARIABLE: specs,
        variables.COMPARE: "1" if job.compare_ranks else None,
    }
    return {name: value for name, value in asked.items() if value}


def for_rank(job: Job, rank: int, port: int, run_id: str, error_file: str) -> dict[str, str]:
    env = outside_any_watch(job.env) | _asked_for(job) | {variables.WATCH: variables.STACKS_ONLY}
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if job.nproc != 1:
        env.setdefault("OMP_NUM_THREADS", "1")
    env |= dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank))
    env |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(job.nproc))
    return env | {
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "TORCHELASTIC_ERROR_FILE": error_file,
    }


def hash_seed(env: Mapping[str, str]) -> str:
    """Ranks under torchrun order their sets differently, and some bugs need that."""
    if replayed := env.get(HASH_SEEDS):
        seeds, rank = replayed.split(","), int(env.get("RANK", 0))
        if rank >= len(seeds) or not all(seed.strip().isdecimal() and int(seed) < 2**32 for seed in seeds):
            raise UsageError(
                f"{HASH_SEEDS} needs one number below 2**32 per rank, as in 7,42; it is {replayed!r}"
            )
        return seeds[rank].strip()
    chosen = env.get("PYTHONHASHSEED", "")
    return chosen if chosen not in ("", "random") else str(int.from_bytes(os.urandom(4), "big") or 1)


def fixed_at_import(env: Mapping[str, str], cwd: str, read: frozenset[str]) -> dict[str, str]:
    """The variables that a server's imports may have acted on, so that a child cannot change them."""
    fixed = {
        name: value
        for name, value in env.items()
        if name in read or name == "RANK" or (name.startswith(_READ_NATIVELY) and "TORCHELASTIC_" not in name)
    }
    if path := fixed.get("PYTHONPATH"):
        fixed["PYTHONPATH"] = os.pathsep.join(os.path.join(cwd, entry) for entry in path.split(os.pathsep))
    return fixed
