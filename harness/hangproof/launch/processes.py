"""Linux's view of processes. The fork server uses this too, so it needs only the standard library."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple, TypeVar

_TICK = 1 / os.sysconf("SC_CLK_TCK")
Key = TypeVar("Key", bound=Hashable)


class Process(NamedTuple):
    pid: int
    parent: int
    session: int
    state: str
    cpu_seconds: float  # with that of the children that it has reaped
    started: int = 0
    exit_code: int | None = None  # once it has ended, until its parent reaps it


def inspect(pid: int) -> Process | None:
    try:
        with open(f"/proc/{pid}/stat", "rb", buffering=0) as file:
            fields = file.read(4096).rpartition(b")")[2].split()
        cpu = sum(map(int, fields[11:15])) * _TICK
        ended = fields[0] in b"ZX" and int(fields[17]) <= 1  # the main thread may end before the others
        code = os.waitstatus_to_exitcode(int(fields[49])) if ended else None
        return Process(pid, int(fields[1]), int(fields[3]), fields[0].decode(), cpu, int(fields[19]), code)
    except (OSError, IndexError, ValueError):
        return None


def everything() -> list[Process]:
    return list(filter(None, (inspect(int(name)) for name in os.listdir("/proc") if name.isdigit())))


def descendants(pid: int, table: Iterable[Process]) -> list[Process]:
    children: dict[int, list[Process]] = {}
    for process in table:
        children.setdefault(process.parent, []).append(process)
    found = children.pop(pid, [])
    for process in found:
        found += children.pop(process.pid, [])
    return found


def families(heads: Mapping[Key, int], table: Iterable[Process]) -> dict[Key, list[Process]]:
    """Give each process to its nearest ancestor among the heads. An orphan goes to its session's leader."""
    by_pid, keys = {process.pid: process for process in table}, {pid: key for key, pid in heads.items()}
    found: dict[Key, list[Process]] = {key: [] for key in heads}
    for process in by_pid.values():
        line = [process.pid]
        while line[-1] not in keys and line[-1] in by_pid and len(line) < 64:
            line.append(by_pid[line[-1]].parent)
        same_session = line[-1] in keys and getattr(by_pid.get(line[-1]), "session", 0) == process.session
        head = process.session if process.session in keys and not same_session else line[-1]
        if head in keys:
            found[keys[head]].append(process)
    return found


def open_file(pid: int, suffix: str) -> str | None:
    """A path, through /proc, to a file that the process has open. The file need not have a name."""
    for name in sorted(os.listdir(f"/proc/{pid}/fd"), key=int):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/{pid}/fd/{name}").removesuffix(" (deleted)").endswith(suffix):
                return f"/proc/{pid}/fd/{name}"
    return None


def bytes_moved(pid: int) -> int:
    """Bytes that the process has read and written."""
    return sum(int(_field(pid, "io", name) or 0) for name in ("rchar", "wchar"))


def was_started_with(pid: int, variables: set[bytes]) -> bool:
    """Whether the process's first environment has one of these NAME=VALUE entries."""
    try:
        with open(f"/proc/{pid}/environ", "rb") as file:
            return not variables.isdisjoint(file.read().split(b"\0"))
    except OSError:
        return False


def catches(pid: int, number: int) -> bool:
    return bool(int(_field(pid, "status", "SigCgt") or "0", 16) >> (number - 1) & 1)


def send(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)


def _field(pid: int, file: str, name: str) -> str | None:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{file}", errors="replace") as lines:
        return next((line.split()[1] for line in lines if line.startswith(f"{name}:")), None)
    return None
