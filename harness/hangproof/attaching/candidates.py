"""List the Python processes that may be ranks, with what /proc and py-spy say about each."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import psutil

from hangproof.attaching.reader import StackReader, cwd_of, lacks_rights
from hangproof.importers.py_spy import Thread
from hangproof.launch import processes
from hangproof.model.errors import UsageError

LOADER_WORKER = "pt_data_worker"  # the name that a DataLoader's worker gives itself
GLOO_LOOP = "gloo_tcp_loop"  # and that of the thread that serves gloo's sockets
GLOO_WORKER = "pt_gloo_runloop"  # and of those that run its collectives
_BACKEND_THREADS = {GLOO_LOOP: "gloo", GLOO_WORKER: "gloo", "pt_nccl_watchdg": "nccl"}
_GPU_DRIVERS = (b"/libcuda.so", b"/libamdhip64.so", b"/libze_loader.so")


class Candidate(NamedTuple):
    pid: int
    parent: int
    # Those that it was started with. What it has set since, as after a fork, cannot be seen.
    variables: Mapping[str, str]
    main: Thread = Thread(0, ())
    command: tuple[str, ...] = ()
    cwd: str = ""
    has_torch: bool = True
    has_gpu: bool = False
    backends: frozenset[str] = frozenset()  # those whose threads it has. A forked child has none
    ancestors: tuple[int, ...] = ()  # its parent first


def find(pids: Collection[int], reader: StackReader) -> list[Candidate]:
    """Among these processes and their descendants; or without any, among the user's. Those of root are everyone's."""
    table = {each.pid: each.info for each in psutil.process_iter(["ppid", "uids", "name", "status"])}
    if missing := [pid for pid in pids if pid not in table or table[pid]["status"] == psutil.STATUS_ZOMBIE]:
        raise UsageError(f"there is no process {missing[0]}")
    parents = {pid: info["ppid"] for pid, info in table.items()}
    found, denied = list[Candidate](), list[int]()
    for pid, info in table.items():
        ancestors = _ancestors(pid, parents)
        is_ours = os.geteuid() in (0, info["uids"] and info["uids"].real)
        is_asked_for = any(each in pids for each in (pid, *ancestors)) if pids else is_ours
        if is_asked_for and pid != os.getpid() and info["name"] != LOADER_WORKER:
            try:
                found += filter(None, [_describe(pid, ancestors)])
            except PermissionError:
                denied += [pid] if pid in pids or _looks_like_python(pid, info["name"]) else []
    if denied and not any(each.has_torch for each in found):
        raise lacks_rights(denied[0])
    threads = reader.read([each.pid for each in found if each.has_torch])
    return [each._replace(main=threads[each.pid][0]) if each.pid in threads else each for each in found]


def _describe(pid: int, ancestors: tuple[int, ...]) -> Candidate | None:
    try:
        if "python" not in os.path.basename(os.readlink(f"/proc/{pid}/exe")):
            return None
        libraries = Path(f"/proc/{pid}/maps").read_bytes()
        command = tuple(psutil.Process(pid).cmdline())
    except (
        FileNotFoundError,
        ProcessLookupError,
        psutil.Error,
    ):  # it has ended, or is a thread of the kernel's
        return None
    return Candidate(
        pid,
        ancestors[0] if ancestors else 0,
        processes.environment_of(pid),
        command=command,
        cwd=cwd_of(pid),
        has_torch=b"/libtorch_python.so" in libraries,
        has_gpu=any(driver in libraries for driver in _GPU_DRIVERS),
        backends=frozenset(filter(None, map(_BACKEND_THREADS.get, thread_names(pid).values()))),
        ancestors=ancestors,
    )


def thread_names(pid: int) -> dict[int, str]:
    names = {}
    for thread_id in processes.threads_of(pid):
        with contextlib.suppress(OSError):
            names[thread_id] = Path(f"/proc/{pid}/task/{thread_id}/comm").read_text(errors="replace").strip()
    return names


def _looks_like_python(pid: int, name: str | None) -> bool:
    """By what anyone may read. torch renames some of its processes."""
    try:
        program = os.path.basename(psutil.Process(pid).cmdline()[0])
    except (psutil.Error, IndexError):
        return False
    return program.startswith("python") or (name or "").startswith("pt_")


def _ancestors(pid: int, parents: Mapping[int, int]) -> tuple[int, ...]:
    line: list[int] = []
    while (pid := parents.get(pid, 0)) and pid not in line:  # the table is not read at one instant
        line.append(pid)
    return tuple(line)
