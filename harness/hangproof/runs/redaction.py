"""Keep secrets out of a run folder, which is meant to be attached to a bug report."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

# Whole names, never prefixes: a site may keep a credential under any prefix.
ALLOWED_VARIABLES = frozenset(
    "CUDA_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING CUDA_DEVICE_MAX_CONNECTIONS GLOO_SOCKET_IFNAME "
    "NCCL_ALGO NCCL_DEBUG NCCL_IB_DISABLE NCCL_IB_HCA NCCL_P2P_DISABLE NCCL_PROTO NCCL_SHM_DISABLE "
    "NCCL_SOCKET_IFNAME MASTER_ADDR OMP_NUM_THREADS MKL_NUM_THREADS PYTHONHASHSEED PYTORCH_CUDA_ALLOC_CONF "
    "SLURM_JOB_ID SLURM_NNODES SLURM_NODEID SLURM_NTASKS TORCH_DISTRIBUTED_DEBUG TORCH_FR_BUFFER_SIZE "
    "TORCH_NCCL_ASYNC_ERROR_HANDLING TORCH_NCCL_BLOCKING_WAIT TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC".split()
)
_HIDDEN = "REDACTED"
_SECRET = r"(?:token|secret|password|passwd|credentials?|auth|(?:api|access|private|wandb)[-_]?key)"
_SECRET_OPTION = re.compile(rf"--?[\w.-]*{_SECRET}", re.IGNORECASE)
_SECRET_VARIABLE = re.compile(rf"({_SECRET}|KEY)(_|$)", re.IGNORECASE)
_VALUE = r"""(?:"[^"]*"|'[^']*'|[^\s;&|]+)"""
_SECRET_PAIR = re.compile(rf"({_SECRET}=|(?<!\S)--[\w.-]*{_SECRET} +){_VALUE}", re.IGNORECASE)
# A small number, or the name of another variable, is no secret, and launch scripts are full of them.
_ASSIGNMENT = re.compile(rf"(?<![^\s;&|(,=])([A-Z][A-Z0-9_]*)=(?!(?:\d{{1,5}}|\$\w+)(?!\S)){_VALUE}")
_URL_LOGIN = re.compile(r"(?<=://)[^/\s@]+(?=@)")


def without_secrets(words: Sequence[str], env: Mapping[str, str]) -> list[str]:
    """A command with its secrets replaced. A word may be a whole shell script, so each is searched."""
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
