"""Read the stacks of other processes with py-spy. It does not stop them, and they cannot notice it."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from hangproof.importers.py_spy import Thread, parse_threads
from hangproof.model.errors import HangproofError
from hangproof.supervise.stacks import find_py_spy

_TRIES = 3  # a read fails if the stack changes under it
_SECONDS = 5.0
_YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


class StackReader:
    def __init__(self) -> None:
        program = find_py_spy()
        if program is None:
            raise HangproofError("attach needs py-spy: pip install py-spy")
        self._program = program
        self.errors: dict[int, str] = {}  # py-spy's latest, for each process

    def read(self, pids: Collection[int]) -> dict[int, list[Thread]]:
        """Each process's threads, the main one first. One that cannot be read is left out."""
        with ThreadPoolExecutor() as pool:
            return {
                pid: threads for pid, threads in zip(pids, pool.map(self._read, pids), strict=True) if threads
            }

    def _read(self, pid: int) -> list[Thread]:
        command = [self._program, "dump", "--nonblocking", "--json", "--pid", str(pid)]
        for options in [["--locals"]] * _TRIES + [[]]:
            try:
                done = subprocess.run(
                    [*command, *options], stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS
                )
            except (OSError, subprocess.TimeoutExpired) as error:
                self.errors[pid] = str(error)
                break
            with contextlib.suppress(ValueError):
                return parse_threads(done.stdout, cwd_of(pid))
            self.errors[pid] = done.stderr.decode(errors="replace").strip().partition("\n")[0]
            if "Permission Denied" in self.errors[pid]:
                raise lacks_rights(pid)
        return []


def cwd_of(pid: int) -> str:
    try:
        return os.readlink(f"/proc/{pid}/cwd")
    except OSError:
        return ""


def lacks_rights(pid: int) -> HangproofError:
    """The error for a process that may not be read, with what to do about it."""
    scope, is_ours = "0", True
    with contextlib.suppress(OSError):
        is_ours = os.stat(f"/proc/{pid}").st_uid == os.geteuid()
        scope = _YAMA.read_text().strip()
    sudo = 'Run `sudo "$(command -v hangproof)" attach ...`'
    container = (
        "A container needs `--cap-add SYS_PTRACE`, or SYS_PTRACE in its Kubernetes securityContext; "
        "`docker exec --privileged` gives that to one that is running."
    )
    if scope == "3":
        advice = "kernel.yama.ptrace_scope is 3, which forbids it to everyone until the machine restarts."
    elif os.geteuid() == 0:
        advice = container
    elif not is_ours:
        advice = f"It is another user's. {sudo}, or attach as that user."
    elif scope != "0":
        advice = f"{sudo}, or have kernel.yama.ptrace_scope set to 0; it is {scope}. {container}"
    else:
        advice = f"{sudo}. {container}"
    return HangproofError(
        f"attach needs ptrace rights to read process {pid}. {advice} Without them, give the job's log to "
        "`hangproof explain` once it has timed out, and start it under `hangproof watch` next time"
    )
