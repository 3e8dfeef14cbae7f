"""Keep secrets out of a run folder, which is meant to be attached to a bug report."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hangproof.model.job import Command, Function, Job

# Whole names, never prefixes: a site may keep a credential under any prefix.
ALLOWED_VARIABLES = frozenset(
    "CUDA_VISIBLE_DEVICES CUDA_LAUNCH_BLOCKING CUDA_DEVICE_MAX_CONNECTIONS GLOO_SOCKET_IFNAME "
    "NCCL_ALGO NCCL_DEBUG NCCL_IB_DISABLE NCCL_IB_HCA NCCL_P2P_DISABLE NCCL_PROTO NCCL_SHM_DISABLE "
    "NCCL_SOCKET_IFNAME MASTER_ADDR OMP_NUM_THREADS MKL_NUM_THREADS PYTHONHASHSEED PYTORCH_CUDA_ALLOC_CONF "
    "SLURM_JOB_ID SLURM_NNODES SLURM_NODEID SLURM_NTASKS TORCH_DISTRIBUTED_DEBUG TORCH_FR_BUFFER_SIZE "
    "TORCH_NCCL_ASYNC_ERROR_HANDLING TORCH_NCCL_BLOCKING_WAIT TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC".split()
)
_HIDDEN = "REDACTED"
_HARMLESS_WORDS = frozenset(
    "- -- true false yes no on off none null auto cpu gpu cuda gloo nccl mpi c10d static etcd fork spawn "
    "ddp ddp_spawn fsdp deepspeed fp16 bf16 fp32 16-mixed bf16-mixed run launch exec fit train eval test".split()
)
_SHELL_WORDS = frozenset("for in do done if then else fi while wait export cd set".split())
_SHELLS = ("sh", "bash", "dash", "zsh")
_NUMBER = re.compile(r"-?(\d{1,5}(\.\d{0,8})?|\.\d{1,8})([eE]-?\d\d?)?")  # too short for a key
_NAME = r"[A-Za-z]{1,24}(\d{1,3}[a-z]?)?([-_./][A-Za-z]{1,24}(\d{1,3}[a-z]?)?)*"
# A value may follow a short option with no space, as in `-psecret`.
_OPTION = re.compile(rf"--{_NAME}|-[A-Za-z]\d{{0,3}}|-[a-z]{{2}}")
_ASSIGNMENT = re.compile(rf"(?P<name>(--?|\+\+?)?{_NAME})=(?P<value>.*[^=].*)", re.DOTALL)
_MODULE = re.compile(r"[A-Za-z_][\w.]*")
_ADDRESS = re.compile(r"[\w.-]+(:\d{1,5})?")
_ADDRESS_OPTION = re.compile(r"--(master[-_]addr|rdzv[-_]endpoint|main[-_]process[-_]ip)")
_SECRET_NAME = re.compile(
    r"(token|secret|pass(word|wd|phrase|code)?|pwd|pin(?!.mem)|otp|credentials?|auth|key|sig)(?![a-z])", re.I
)
_SHELL_WORD = re.compile(r"""(?:"[^"]*"|'[^']*'|[^\s;&|()<>])+""")
_SHELL_VARIABLE = re.compile(r'"?\$(\w+|\{\w+\}|@)"?')


def without_secrets(words: Sequence[str], cwd: Path, in_a_shell: bool = False) -> list[str]:
    """A command with only what is known to be harmless: programs, files, names of options, and small numbers."""
    kept: list[str] = []
    for at, word in enumerate(words):
        before = words[at - 1] if at else ""
        if _OPTION.fullmatch(word) and (word.startswith("--") or not _is_secret_option(before)):
            kept.append(word)
        elif _is_shell_script(words, at):
            kept.append(_script_without_secrets(word, cwd))
        elif before == "-m" and _is_for_python(words[:at]) and _MODULE.fullmatch(word):
            kept.append(word)
        elif (pair := _ASSIGNMENT.fullmatch(word)) and not _is_secret_option(before):
            kept.append(f"{pair['name']}={_value(pair['name'], pair['value'], cwd, in_a_shell)}")
        else:
            kept.append(
                _value(before if before.startswith("-") and "=" not in before else "", word, cwd, in_a_shell)
            )
    return kept


def job_without_secrets(job: Job) -> Job:
    """The job as a stored command may name it."""
    target = job.target
    if isinstance(target, Command):
        target = Command(tuple(without_secrets(target.words, job.cwd)))
    elif not isinstance(target, Function):
        words = without_secrets(target.words, job.cwd)
        target = replace(target, args=tuple(words[len(words) - len(target.args) :]))
    return replace(job, target=target)


def _value(name: str, value: str, cwd: Path, in_a_shell: bool) -> str:
    """`name` is the option or the variable that it is given to, if any."""
    if in_a_shell and _SHELL_VARIABLE.fullmatch(value):
        return value
    if _SECRET_NAME.search(name):
        return _HIDDEN
    is_harmless = (
        name in ALLOWED_VARIABLES
        or value.lower() in _HARMLESS_WORDS
        or (in_a_shell and value in _SHELL_WORDS)
        or (len(value) <= 32 and all(map(_NUMBER.fullmatch, re.split("[,:]", value))))
        or (_ADDRESS_OPTION.fullmatch(name) and _ADDRESS.fullmatch(value))
        or os.path.exists(cwd / value)
        or shutil.which(value)
    )
    return value if is_harmless else _HIDDEN


def _is_secret_option(word: str) -> bool:
    return bool(_OPTION.fullmatch(word) and _SECRET_NAME.search(word))


def _is_for_python(words: Sequence[str]) -> bool:
    """Whether the `-m` at their end names a module, and is not an option of the job's own."""
    return not any(word.endswith(".py") for word in words) and words.count("-m") <= 1 + (
        "torch.distributed.run" in words
    )


def _is_shell_script(words: Sequence[str], at: int) -> bool:
    return (
        at >= 2
        and os.path.basename(words[at - 2]) in _SHELLS
        and bool(re.fullmatch(r"-[a-z]*c", words[at - 1]))
    )


def _script_without_secrets(script: str, cwd: Path) -> str:
    kept = iter(without_secrets(_SHELL_WORD.findall(script), cwd, in_a_shell=True))
    return _SHELL_WORD.sub(lambda _: next(kept), script)
