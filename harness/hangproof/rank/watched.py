"""The start of every Python process under `hangproof watch`. Most are no ranks, so this imports little."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from hangproof.ledger import exits
from hangproof.rank.patching import when_imported, wrap_builtin
from hangproof.rank.startup import stack_dumps

VARIABLE = "HANGPROOF_WATCH"  # the folder for ledgers
STACKS_ONLY = "stacks-only"  # its value under `hangproof run`, for the children of ranks
OVERLAY = "HANGPROOF_OVERLAY"  # set in the trials of a hunt
HOOK_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "hook")
_CLAIMED = "HANGPROOF_CLAIMED"  # the rank variables that an ancestor has taken as its own
OWN_VARIABLES = (VARIABLE, _CLAIMED)
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),  # Lightning's relaunch
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)

folder = ""
_saw_a_rank_fail = False


def begin() -> None:
    global folder
    wanted = os.environ.get(VARIABLE)
    if folder or not wanted:
        return
    with contextlib.suppress(OSError):
        stack_dumps.answer_anonymously()
    isolate_files(wanted)
    if wanted == STACKS_ONLY:
        return
    folder = wanted
    wrap_builtin(os, "waitpid", _reap)
    wrap_builtin(os, "kill", _signal)
    wrap_builtin(os, "killpg", _signal)
    if seat := claim_rank_variables():
        from hangproof.rank import seats

        seats.expect(folder, *seat)
    when_imported("torch", _hook_torch)  # last: a seat is taken before the recorder sees the call


def isolate_files(ledgers: str) -> None:
    if root := os.environ.get(OVERLAY):
        from hangproof.rank import overlay

        overlay.install(root, ledgers)


def claim_rank_variables() -> tuple[int, int] | None:
    """The rank and world size that the environment gives this process, and not its children."""
    for names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if names[0] == "LOCAL_RANK" and os.environ.get("NODE_RANK", "0") != "0":
            continue
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            claim = f"{names[0]}:{rank}/{size}"
            inherited, os.environ[_CLAIMED] = os.environ.get(_CLAIMED), claim
            return None if inherited == claim else (int(rank), int(size))
    return None


def _hook_torch(torch: ModuleType) -> None:
    from hangproof.rank import seats

    seats.install(folder)


def _reap(original: Callable[..., tuple[int, int]], *args: Any) -> tuple[int, int]:
    __tracebackhide__ = True
    global _saw_a_rank_fail
    pid, status = original(*args)
    if pid > 0 and not os.WIFSTOPPED(status) and not os.WIFCONTINUED(status):
        code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        _saw_a_rank_fail |= exits.add(folder, pid, exits.STATUS, code) and code != 0
    return pid, status


def _signal(original: Callable[..., None], pid: int, number: int) -> None:
    """A rank that a launcher stops is not to blame. Lightning's launcher is rank 0, and stops itself too."""
    __tracebackhide__ = True
    if number in exits.STOPS and (pid != os.getpid() or _saw_a_rank_fail):
        exits.add(folder, pid, exits.STOPPED)
    original(pid, number)
