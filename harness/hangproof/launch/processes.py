"""The system's view of processes, which may end at any moment. /proc is read only for what psutil lacks."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection
from typing import NamedTuple

import psutil

_MAX_ANCESTORS = 64  # the table is not read at one instant, so it could have a loop


class Life(NamedTuple):
    started: int  # tells a process from a later one with its pid
    exit_code: int | None  # once it has ended, until its parent reaps it


def life_of(pid: int) -> Life | None:
    """None if there is no such process. Only /proc has the exit status of another process's child."""
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b")")[2].split()
        has_ended = fields[0] in b"ZX" and int(fields[17]) <= 1  # the main thread may end before the others
        return Life(int(fields[19]), os.waitstatus_to_exitcode(int(fields[49])) if has_ended else None)
    except (OSError, IndexError, ValueError):
        return None


def catches(pid: int, number: int) -> bool:
    """Whether the process has a handler for this signal."""
    with contextlib.suppress(OSError), open(f"/proc/{pid}/status", "rb") as lines:
        mask = next((line.split()[1] for line in lines if line.startswith(b"SigCgt:")), b"0")
        return bool(int(mask, 16) >> (number - 1) & 1)
    return False


def open_file(pid: int, suffix: str) -> str | None:
    """A path, through /proc, to a file that the process has open. The file need not have a name."""
    for name in sorted(os.listdir(f"/proc/{pid}/fd"), key=int):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{name}").removesuffix(" (deleted)").endswith(suffix):
                return f"/proc/{pid}/fd/{name}"
    return None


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


def usage_of(pids: Collection[int]) -> tuple[float, int]:
    """The CPU seconds of these processes and the children that they have reaped, and their bytes of I/O."""
    seconds, moved = 0.0, 0
    for pid in pids:
        with contextlib.suppress(psutil.Error, AttributeError):  # a kernel may be built without I/O counters
            process = psutil.Process(pid)
            seconds += sum(process.cpu_times()[:4])
            io = process.io_counters()
            moved += io.read_chars + io.write_chars
    return seconds, moved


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
