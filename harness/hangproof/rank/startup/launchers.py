"""Under `hangproof watch`: read the rank that a launcher has given, and note what it does to its ranks."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from hangproof.ledger import exits
from hangproof.rank.patching import wrap_builtin
from hangproof.rank.state import state

CLAIMED = "HANGPROOF_CLAIMED"  # the rank variables that an ancestor has taken as its own
_RANK_VARIABLES = (
    ("RANK", "WORLD_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE"),  # Lightning's relaunch
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_NTASKS"),
)


def install() -> None:
    wrap_builtin(os, "waitpid", _reap)
    wrap_builtin(os, "kill", _signal)
    wrap_builtin(os, "killpg", _signal)


def has_peers() -> bool:
    """Whether the environment makes this process one of several ranks."""
    pairs = ((os.environ.get(rank, ""), os.environ.get(size, "")) for rank, size in _RANK_VARIABLES)
    return any(rank.isdecimal() and size.isdecimal() and int(size) > 1 for rank, size in pairs)


def claim_rank_variables() -> tuple[int, int] | None:
    """The rank and world size that the environment gives this process, and not its children."""
    for names in _RANK_VARIABLES:
        rank, size = (os.environ.get(name, "") for name in names)
        if names[0] == "LOCAL_RANK" and os.environ.get("NODE_RANK", "0") != "0":
            continue
        if rank.isdecimal() and size.isdecimal() and int(rank) < int(size):
            claim = f"{names[0]}:{rank}/{size}"
            inherited, os.environ[CLAIMED] = os.environ.get(CLAIMED), claim
            return None if inherited == claim else (int(rank), int(size))
    return None


def _reap(original: Callable[..., tuple[int, int]], *args: Any) -> tuple[int, int]:
    __tracebackhide__ = True
    pid, status = original(*args)
    if pid > 0 and not os.WIFSTOPPED(status) and not os.WIFCONTINUED(status):
        code = -os.WTERMSIG(status) if os.WIFSIGNALED(status) else os.WEXITSTATUS(status)
        if exits.add(state.watch_folder, pid, exits.STATUS, code):
            state.has_reaped_a_rank = True
            if code != 0:
                state.failure_seen_by = os.getpid()
    return pid, status


def _signal(original: Callable[..., None], pid: int, number: int) -> None:
    """A rank that a launcher stops is not to blame. Lightning's launcher is rank 0, and stops itself too."""
    __tracebackhide__ = True
    if number in exits.STOPS and (pid != os.getpid() or pid == state.failure_seen_by):
        exits.add(state.watch_folder, pid, exits.STOPPED)
    original(pid, number)
