"""Take the Python stacks of running processes: send a signal, and read what their `faulthandler` writes."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection

import psutil

from hangproof.importers.faulthandler_dump import parse_dump
from hangproof.launch import processes
from hangproof.model.frames import Stack
from hangproof.model.history import ThreadStack
from hangproof.rank.forkserver.processes import send
from hangproof.rank.startup.stack_dumps import DUMP_SIGNAL, SUFFIX

_ANSWER_SECONDS = 1.0
_QUIET_SECONDS = 0.01
_MAX_CHILDREN = 8
_SILENT_STATES = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP, psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)


def take(pids: Collection[int], children: bool, root: int = 0) -> dict[int, list[ThreadStack]]:
    """Each process's threads, then the main threads of its descendants. Of `root`, only the latter."""
    answers = _ask(pids, _ANSWER_SECONDS)
    heads = [*pids, root] if root else pids
    found = {pid: _name_threads(answers.get(pid, [])) for pid in heads}
    if children and heads:
        others = {
            head: [pid for pid in family if pid != head and _can_answer(pid)][:_MAX_CHILDREN]
            for head, family in processes.families(heads).items()
        }
        answers = _ask([pid for family in others.values() for pid in family], _ANSWER_SECONDS / 5)
        for head, family in others.items():
            found[head] += [
                ThreadStack(stack, "child") for pid in family for stack in answers.get(pid, [])[:1]
            ]
    return found


def at_fatal_signal(stem: str) -> list[ThreadStack]:
    """The stacks that a ledger's process wrote as a fatal signal hit it."""
    _, fatal, dump = _read(stem + SUFFIX).rpartition("Fatal Python error")
    return _name_threads(parse_dump(dump)) if fatal else []


def was_aborted(stem: str) -> bool:
    return "Fatal Python error: Aborted" in _read(stem + SUFFIX)


def _name_threads(threads: list[Stack]) -> list[ThreadStack]:
    return [
        ThreadStack(stack, "thread" if i else "main") for i, stack in enumerate(threads) if stack or not i
    ]


def _can_answer(pid: int) -> bool:
    """The signal would kill a process that does not catch it, and a stopped one cannot answer."""
    return processes.state_of(pid) not in _SILENT_STATES and processes.catches(pid, DUMP_SIGNAL)


def _ask(pids: Collection[int], patience: float) -> dict[int, list[Stack]]:
    """A forked child shares its parent's file, so those take turns."""
    queues: dict[tuple[int, int], list[tuple[int, str]]] = {}
    for pid in filter(_can_answer, pids):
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
            send(pid, DUMP_SIGNAL)
    deadline, texts = time.monotonic() + patience, dict.fromkeys(files, "")
    while time.monotonic() < deadline:
        time.sleep(_QUIET_SECONDS)
        before, texts = texts, {pid: _read(file) or texts[pid] for pid, file in files.items()}
        if texts == before and all(_is_whole(text) or not _can_answer(pid) for pid, text in texts.items()):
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
