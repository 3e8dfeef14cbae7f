"""Take the Python stacks of running processes. There are three ways, and each is tried where the last has failed.

1. The process's own responder thread. It needs the GIL.
2. py-spy, which only reads the process's memory. It needs ptrace rights.
3. A signal to `faulthandler`. That wakes some calls, and can crash a process whose threads are running. So it is
   only for a job that is about to be killed.
"""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import subprocess
import sysconfig
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from hangproof.importers.faulthandler_dump import parse_dump
from hangproof.importers.py_spy import parse_threads
from hangproof.launch import processes
from hangproof.model.frames import Stack, without_own_frames
from hangproof.model.history import ThreadStack
from hangproof.rank.forkserver.processes import send
from hangproof.rank.startup.stack_dumps import DUMP_SIGNAL, SUFFIX
from hangproof.rank.threads.responder import STACKS
from hangproof.supervise import responders

_ANSWER_SECONDS = 0.5
_PY_SPY_SECONDS = 5.0
_QUIET_SECONDS = 0.01
_MAX_CHILDREN = 8


class Sample(NamedTuple):
    """One thread's stack."""

    pid: int
    thread_id: int  # 0 if it is not known
    stack: Stack


def take(pids: Collection[int], children: bool, root: int, may_signal: bool) -> dict[int, list[Sample]]:
    """Each process's threads, the main one first, then the main threads of its descendants.

    Of `root`, only the latter.
    """
    heads = [*pids, root] if root else pids
    families = processes.families(heads) if children and heads else {}
    descendants = {
        head: [pid for pid in family if pid != head and _is_attached(pid)][:_MAX_CHILDREN]
        for head, family in families.items()
    }
    found = _sample([*pids, *(pid for family in descendants.values() for pid in family)], may_signal)
    return {
        head: [
            *found.get(head, []),
            *(s for pid in descendants.get(head, []) for s in found.get(pid, [])[:1]),
        ]
        for head in heads
    }


def at_fatal_signal(stem: str) -> list[ThreadStack]:
    """The stacks that a ledger's process wrote as a fatal signal hit it."""
    _, fatal, dump = _read(stem + SUFFIX).rpartition("Fatal Python error")
    threads = enumerate(parse_dump(dump) if fatal else [])
    return [ThreadStack(stack, "thread" if i else "main") for i, stack in threads if stack or not i]


def was_aborted(stem: str) -> bool:
    return "Fatal Python error: Aborted" in _read(stem + SUFFIX)


def _sample(pids: list[int], may_signal: bool) -> dict[int, list[Sample]]:
    found = {
        pid: [Sample(pid, thread.id, thread.stack) for thread in answer.threads]
        for pid, answer in responders.ask(pids, STACKS, _ANSWER_SECONDS).items()
    }
    if (silent := [pid for pid in pids if pid not in found]) and (program := find_py_spy()):
        with ThreadPoolExecutor() as pool:
            dumps = pool.map(functools.partial(_by_py_spy, program), silent)
            found |= {pid: own for pid, own in zip(silent, dumps, strict=True) if own}
    if may_signal:
        found |= _by_signal([pid for pid in pids if pid not in found])
    return found


def _is_attached(pid: int) -> bool:
    """Whether it is a Python that has loaded hangproof. The signal would kill any other process."""
    return processes.catches(pid, DUMP_SIGNAL)


def find_py_spy() -> str | None:
    """Not from several threads at once: the first use of `sysconfig` is not thread-safe."""
    folders = [
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", "posix_user"),
        *os.get_exec_path(),
    ]
    return shutil.which("py-spy", path=os.pathsep.join(folders))


def _by_py_spy(program: str, pid: int) -> list[Sample]:
    command = [program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
    try:
        dump = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PY_SPY_SECONDS)
        threads = parse_threads(dump.stdout)
    except (OSError, ValueError, subprocess.TimeoutExpired):
        return []
    return [Sample(pid, thread.id, without_own_frames(list(thread.stack))) for thread in threads]


def _by_signal(pids: Collection[int]) -> dict[int, list[Sample]]:
    """A forked child shares its parent's file, so those take turns."""
    queues: dict[tuple[int, int], list[tuple[int, str]]] = {}
    for pid in filter(_can_answer, pids):
        for name, file in processes.open_files(pid).items():
            with contextlib.suppress(OSError):
                if name.endswith(SUFFIX):
                    found = os.stat(file)
                    queues.setdefault((found.st_dev, found.st_ino), []).append((pid, file))
                    break
    dumps: dict[int, str] = {}
    while turn := dict(queue.pop() for queue in queues.values() if queue):
        dumps |= _signal_at_once(turn)
    return {pid: [Sample(pid, 0, stack) for stack in parse_dump(dump)] for pid, dump in dumps.items()}


def _can_answer(pid: int) -> bool:
    return responders.can_run(pid) and _is_attached(pid)


def _signal_at_once(files: dict[int, str]) -> dict[int, str]:
    for pid, file in files.items():
        with contextlib.suppress(OSError):
            os.truncate(file, 0)
            send(pid, DUMP_SIGNAL)
    deadline, texts = time.monotonic() + _ANSWER_SECONDS, dict.fromkeys(files, "")
    while time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        before, texts = texts, {pid: _read(file) or texts[pid] for pid, file in files.items()}
        if texts == before and all(_is_whole(text) or not _can_answer(pid) for pid, text in texts.items()):
            break
    return texts


def _is_whole(dump: str) -> bool:
    """A dump has no end mark, but its last line is the main thread's outermost frame."""
    ends = ("in <module>", "in _run_module_as_main", "in _shutdown", "in wrapper", "...", "Python frame>")
    return dump.rstrip("\n").endswith(ends)


def _read(file: str) -> str:
    try:
        with open(file, "rb") as dump:
            return dump.read(1 << 22).decode(errors="replace")
    except OSError:
        return ""
