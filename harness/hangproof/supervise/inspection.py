"""Look into running processes from outside: their stacks, and whether they are getting anywhere."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Hashable, Mapping
from typing import TypeVar

from hangproof.importers.faulthandler_dump import parse_dump
from hangproof.launch import processes
from hangproof.model.frames import Stack
from hangproof.model.history import ThreadStack
from hangproof.rank.startup.stack_dumps import DUMP_SIGNAL, SUFFIX

_ANSWER_SECONDS = 1.0
_QUIET_SECONDS = 0.01
_MAX_CHILDREN = 8
# An idle rank still uses a little CPU, in gloo's and NCCL's own threads.
_BUSY_SHARE = 0.05
Key = TypeVar("Key", bound=Hashable)


def take_stacks(
    pids: Mapping[Key, int], children: bool, mute: Key | None = None
) -> dict[Key, list[ThreadStack]]:
    """Each process's threads, then the main threads of its descendants. Of `mute`, only the latter."""
    answers = _ask([pid for key, pid in pids.items() if key != mute], _ANSWER_SECONDS)
    found = {key: name_threads(answers.get(pid, [])) for key, pid in pids.items()}
    if children and pids:
        families = processes.families(pids, processes.everything())
        others = {
            key: [p.pid for p in family if p.pid != pids[key] and can_answer(p.pid)][:_MAX_CHILDREN]
            for key, family in families.items()
        }
        answers = _ask([pid for family in others.values() for pid in family], _ANSWER_SECONDS / 5)
        for key, family in others.items():
            found[key] += [
                ThreadStack(stack, "child") for pid in family for stack in answers.get(pid, [])[:1]
            ]
    return found


def last_words(stem: str) -> list[ThreadStack]:
    """The stacks that a rank wrote as a fatal signal hit it."""
    _, fatal, dump = _read(stem + SUFFIX).rpartition("Fatal Python error")
    return name_threads(parse_dump(dump)) if fatal else []


def was_aborted(stem: str) -> bool:
    return "Fatal Python error: Aborted" in _read(stem + SUFFIX)


def name_threads(threads: list[Stack]) -> list[ThreadStack]:
    return [
        ThreadStack(stack, "thread" if i else "main") for i, stack in enumerate(threads) if stack or not i
    ]


def can_answer(pid: int) -> bool:
    """The signal would kill a process that does not catch it, and a stopped one cannot answer."""
    process = processes.inspect(pid)
    return process is not None and process.state not in "TtZX" and processes.catches(pid, DUMP_SIGNAL)


def _ask(pids: list[int], patience: float) -> dict[int, list[Stack]]:
    """A forked child shares its parent's file, so those take turns."""
    queues: dict[tuple[int, int], list[tuple[int, str]]] = {}
    for pid in filter(can_answer, pids):
        with contextlib.suppress(OSError):
            if file := processes.open_file(pid, SUFFIX):
                found = os.stat(file)
                queues.setdefault((found.st_dev, found.st_ino), []).append((pid, file))
    answers: dict[int, list[Stack]] = {}
    while turn := dict(queue.pop() for queue in queues.values() if queue):
        answers |= _ask_at_once(turn, patience)
    return answers


def _ask_at_once(files: dict[int, str], patience: float) -> dict[int, list[Stack]]:
    for pid, file in files.items():
        with contextlib.suppress(OSError):
            os.truncate(file, 0)
            processes.send(pid, DUMP_SIGNAL)
    deadline, texts = time.monotonic() + patience, dict.fromkeys(files, "")
    while time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        before, texts = texts, {pid: _read(file) or texts[pid] for pid, file in files.items()}
        if texts == before and all(_is_whole(text) or not can_answer(pid) for pid, text in texts.items()):
            break
    return {pid: parse_dump(text) for pid, text in texts.items()}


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


class Activity:
    """CPU time and I/O of each process with its children, between one look and the next."""

    def __init__(self) -> None:
        self._before: dict[Hashable, tuple[float, int]] = {}
        self._when = 0.0

    def busy(self, pids: Mapping[Key, int], now: float) -> set[Key]:
        usage: dict[Hashable, tuple[float, int]] = {}
        busy = set()
        for key, family in processes.families(pids, processes.everything()).items():
            cpu = sum(process.cpu_seconds for process in family)
            moved = sum(processes.bytes_moved(process.pid) for process in family)
            usage[key] = (cpu, moved)
            cpu_before, moved_before = self._before.get(key, (0.0, 0))
            if cpu - cpu_before > max(_BUSY_SHARE * (now - self._when), 0.025) or moved > moved_before:
                busy.add(key)
        self._before, self._when = usage, now
        return busy
