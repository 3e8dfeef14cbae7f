"""How a run was started, as far as that is safe to pass on: `run.json` is written from this."""

from __future__ import annotations

import functools
import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence

from hangproof.model.job import DEFAULT_STALL, Command, Function, Job, Module

# Whole names, never prefixes: a site may keep a credential under any prefix.
ALLOWED_VARIABLES = frozenset(
    "CUDA_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING CUDA_DEVICE_MAX_CONNECTIONS GLOO_SOCKET_IFNAME "
    "NCCL_ALGO NCCL_DEBUG NCCL_IB_DISABLE NCCL_IB_HCA NCCL_P2P_DISABLE NCCL_PROTO NCCL_SHM_DISABLE "
    "NCCL_SOCKET_IFNAME MASTER_ADDR OMP_NUM_THREADS MKL_NUM_THREADS PYTHONHASHSEED PYTORCH_CUDA_ALLOC_CONF "
    "SLURM_JOB_ID SLURM_NNODES SLURM_NODEID SLURM_NTASKS TORCH_DISTRIBUTED_DEBUG TORCH_FR_BUFFER_SIZE "
    "TORCH_NCCL_ASYNC_ERROR_HANDLING TORCH_NCCL_BLOCKING_WAIT TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC".split()
)
_PACKAGES = "hangproof torch lightning pytorch_lightning torchmetrics accelerate transformers".split()
_HIDDEN = "REDACTED"
_SECRET = r"(?:token|secret|password|passwd|credentials?|auth|(?:api|access|private|wandb)[-_]?key)"
_SECRET_OPTION = re.compile(rf"--?[\w.-]*{_SECRET}", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(rf"({_SECRET}|KEY)(_|$)", re.IGNORECASE)
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s;&|]+)"""
_SECRET_PAIR = re.compile(rf"({_SECRET}=|(?<!\S)--[\w.-]*{_SECRET} +){_VALUE}", re.IGNORECASE)
# A small number, or the name of another variable, is no secret, and launch scripts are full of them.
_ASSIGNMENT = re.compile(rf"(?<![^\s;&|(,=])([A-Z][A-Z0-9_]*)=(?!(?:\d{{1,5}}|\$\w+)(?!\S)){_VALUE}")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")
_SITE_FOLDER = re.compile(r"(.*/lib(?:64)?/python(3\.\d+)t?/(?:site|dist)-packages)/torch/")


def of(job: Job, hash_seeds: Sequence[str] = ()) -> dict[str, object]:
    env = {**os.environ, **job.env}
    allowed = {name: env[name] for name in sorted(ALLOWED_VARIABLES & env.keys())}
    test = env.get("PYTEST_CURRENT_TEST", "").rpartition(" (")[0]
    given = {name: value for name, value in job.env.items() if name in allowed}
    given |= {"HANGPROOF_HASH_SEEDS": ",".join(hash_seeds)} if hash_seeds else {}
    words = ["pytest", test] if test and isinstance(job.target, Function) else _command(job)
    variables = [f"{name}={shlex.quote(value)}" for name, value in given.items()]
    return {
        "cwd": str(job.cwd),
        "test": test or None,
        "replay": " ".join([*variables, shlex.join(without_secrets(words, env))]),
        "environment": allowed,
        "versions": {"python": sys.version.split()[0], **_installed(tuple(sys.path))},
    }


def versions_behind(files: Iterable[str]) -> dict[str, str]:
    """Those of the Python whose torch is among these files, if it is not ours. A watched job may run any."""
    site = next(filter(None, map(_SITE_FOLDER.match, files)), None)
    if site is None or site[1] in sys.path:
        return {}
    ours = {name: number for name, number in _installed(tuple(sys.path)).items() if name == "hangproof"}
    return {"python": site[2], **_installed((site[1],)), **ours}


def without_secrets(words: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """A word may be a whole shell script, so each is searched."""
    secrets = [value for name, value in env.items() if _SECRET_VARIABLE.search(name) and len(value) >= 8]

    def cleaned(word: str) -> str:
        for secret in secrets:
            word = word.replace(secret, _HIDDEN)
        word = _ASSIGNMENT.sub(lambda m: m[0] if m[1] in ALLOWED_VARIABLES else f"{m[1]}={_HIDDEN}", word)
        return _URL_LOGIN.sub(_HIDDEN, _SECRET_PAIR.sub(rf"\1{_HIDDEN}", word))

    return [
        _HIDDEN if _SECRET_OPTION.fullmatch(before) and not word.startswith("--") else cleaned(word)
        for before, word in zip(["", *words], words, strict=False)
    ]


def _command(job: Job) -> list[str]:
    target = job.target
    if isinstance(target, Function):
        return list(sys.orig_argv)
    options: dict[str, object] = {"--backend": job.backend}
    if not job.is_watched:
        stall = job.limits.stall if job.limits.stall != DEFAULT_STALL else None
        options = {"-n": job.nproc, **options, "--start": job.start}
        options |= {"--timeout": job.limits.timeout, "--stall": stall}
    else:
        options |= {"--timeout": job.limits.timeout, "--stall": job.limits.stall}
    words = [word for name, value in options.items() if value for word in (name, _plain(value))]
    words += [word for fault in job.faults for word in ("--fault", fault.spec)]
    if isinstance(target, Command):
        flags = ["--report-only"] if job.report_only else []
        return ["hangproof", "watch", *words, *flags, "--", *target.words]
    program = ["-m", target.name] if isinstance(target, Module) else [target.path]
    return ["hangproof", "run", *words, *program, *target.args]


def _plain(value: object) -> str:
    return str(value).removesuffix(".0")


@functools.lru_cache(maxsize=8)
def _installed(path: tuple[str, ...]) -> dict[str, str]:
    """From the names of the folders. importlib.metadata is slow to import, and every run needs these."""
    found: dict[str, str] = {}
    for folder in path:
        try:
            names = os.listdir(folder or ".")
        except OSError:
            continue
        for name in (name for name in names if name.endswith(".dist-info")):
            package, _, number = name.removesuffix(".dist-info").partition("-")
            found.setdefault(package, number)
    return {package.replace("_", "-"): found[package] for package in _PACKAGES if package in found}
