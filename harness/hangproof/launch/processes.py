"""The system's view of processes, which may end at any moment. /proc is read only for what psutil lacks."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

import psutil

_MAX_ANCESTORS = 64  # the table is not read at one instant, so it could have a loop
_TICKS = os.sysconf("SC_CLK_TCK")


class Life(NamedTuple):
    started: int  # tells a process from a later one with its pid
    exit_code: int | None  # once it has ended, until its parent reaps it


class Usage(NamedTuple):
    cpu: float = 0.0  # seconds
    children_cpu: float = 0.0
    read: float = 0  # bytes
    written: float = 0
    writes: float = 0  # calls
    wakeups: float = 0

    @property
    def has_io(self) -> bool:
        return self.read + self.written > 0

    def since(self, earlier: Usage) -> Usage:
        return Usage(*(max(now - then, 0) for now, then in zip(self, earlier, strict=True)))

    @staticmethod
    def sum(parts: Iterable[Usage]) -> Usage:
        return Usage(*map(math.fsum, zip(*parts, strict=True)))


def life_of(pid: int) -> Life | None:
    """None if there is no such process. Only /proc has the exit status of another process's child."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b")")[2].split()
        has_ended = fields[0] in b"ZX" and int(fields[17]) <= 1  # the main thread may end before the others
        return Life(int(fields[19]), os.waitstatus_to_exitcode(int(fields[49])) if has_ended else None)
    except (OSError, IndexError, ValueError):
        return None


def is_alive(pid: int) -> bool:
    life = life_of(pid)
    return life is not None and life.exit_code is None


def parent_of(pid: int) -> int | None:
    try:
        return psutil.Process(pid).ppid()
    except psutil.Error:
        return None


def catches(pid: int, number: int) -> bool:
    """Whether the process has a handler for this signal."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as lines:
        mask = next((line.split()[1] for line in lines if line.startswith(b"SigCgt:")), b"0")
        return bool(int(mask, 16) >> (number - 1) & 1)
    return False


def open_files(pid: int) -> dict[str, str]:
    """A path, through /proc, to each file that the process has open, by its name. It need no longer have that."""
    files: dict[str, str] = {}
    with contextlib.suppress(OSError):
        for number in sorted(os.listdir(f"/proc/{pid}/fd"), key=int):
            with contextlib.suppress(OSError):
                path = f"/proc/{pid}/fd/{number}"
                files.setdefault(os.readlink(path).removesuffix(" (deleted)"), path)
    return files


def state_of(pid: int) -> str:
    """One of psutil's STATUS constants."""
    try:
        return psutil.Process(pid).status()
    except psutil.Error:
        return psutil.STATUS_DEAD


def session_of(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


def environment_of(pid: int) -> dict[str, str]:
    """The variables that the process was started with."""
    try:
        return psutil.Process(pid).environ()
    except psutil.Error:
        return {}


def usage_of(pid: int) -> Usage:
    """Of a whole process, with its threads that have ended, and the children that it has reaped."""
    return _usage_in(f"/proc/{pid}")


def usage_by_thread(pid: int) -> dict[int, Usage]:
    return {n: _usage_in(f"/proc/{pid}/task/{n}")._replace(children_cpu=0.0) for n in threads_of(pid)}


def threads_of(pid: int) -> list[int]:
    try:
        return list(map(int, os.listdir(f"/proc/{pid}/task")))
    except OSError:
        return []


def _usage_in(folder: str) -> Usage:
    """psutil has no I/O for a thread. A kernel may be built without those counters, or the scheduler's."""
    ticks = [int(field) / _TICKS for field in _text_of(f"{folder}/stat").rpartition(b")")[2].split()[11:15]]
    io = [int(field) for field in _text_of(f"{folder}/io").split()[1:8:2]] or [0] * 4
    turns = _text_of(f"{folder}/schedstat").split()[2:3]
    return Usage(sum(ticks[:2]), sum(ticks[2:]), io[0], io[1], io[3], sum(map(int, turns)))


def _text_of(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read(4096)
    return b""


def descendants(pid: int) -> list[int]:
    try:
        return [child.pid for child in psutil.Process(pid).children(recursive=True)]
    except psutil.Error:
        return []


def families(heads: Collection[int]) -> dict[int, list[int]]:
    """Give each process to its nearest ancestor among the heads. An orphan goes to its session's leader."""
    parents = {process.pid: process.info["ppid"] for process in psutil.process_iter(["ppid"])}
    found: dict[int, list[int]] = {head: [] for head in heads}
    for pid in parents:
        line = [pid]
        while line[-1] not in found and line[-1] in parents and len(line) < _MAX_ANCESTORS:
            line.append(parents[line[-1]])
        head, session = line[-1], session_of(pid)
        if session in found and not (head in found and session_of(head) == session):
            head = session
        if head in found:
            found[head].append(pid)
    return found
