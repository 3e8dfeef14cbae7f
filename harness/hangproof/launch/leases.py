"""Give a job GPUs that no other hangproof job on this machine has, such as another xdist worker's."""

from __future__ import annotations

import contextlib
import errno
import hashlib
import os
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Mapping, Sequence

from hangproof.launch import devices
from hangproof.launch.devices import Gpu
from hangproof.model.errors import HangproofError
from hangproof.model.wording import count_of

HELD = "HANGPROOF_GPUS"  # a job that a watched test starts may use the test's own
_RETRY_SECONDS = 0.05
_SILENT_SECONDS = 10.0
_FREEING_SECONDS = 30.0
_locks: weakref.WeakSet[socket.socket] = weakref.WeakSet()


class Lease:
    def __init__(self, python: str = sys.executable) -> None:
        self._python = python  # whose torch lists the GPUs
        self.env: dict[str, str] = {}  # to add to the job's
        self._locks: list[socket.socket] = []
        self._gpus: list[Gpu] = []
        self._job_env: dict[str, str] = {}
        self._strangers: set[int] = set()

    def take(self, needed: int | None, added: Mapping[str, str], signals: Sequence[int]) -> bool:
        """Wait for that many of the visible GPUs, or with None for all. False if a signal comes first."""
        if needed == 0:
            return True
        if needed and (shortfall := devices.shortfall(needed, None, added, self._python)):
            raise HangproofError(shortfall)
        self._job_env, gpus = {**os.environ, **added}, devices.visible(added, self._python).gpus
        if not gpus:
            return True
        if not self._wait_for(needed or len(gpus), gpus, signals):
            return False
        self.env = {HELD: ",".join(gpu.identity for gpu in self._gpus)}
        if len(self._gpus) < len(gpus):
            self.env[devices.VISIBLE] = ",".join(gpu.entry for gpu in self._gpus)
        self._strangers = self._users()
        return True

    def give_back(self) -> None:
        """The job's processes are dead by now, but the driver may still be freeing their memory."""
        try:
            deadline = time.monotonic() + _FREEING_SECONDS
            while self.env and (left := self._users() - self._strangers):
                if time.monotonic() > deadline:
                    print(f"hangproof: warning: the processes {sorted(left)} hold a GPU", file=sys.stderr)
                    break
                time.sleep(_RETRY_SECONDS)
        finally:
            self.env = {}
            self._unlock()

    def _wait_for(self, needed: int, gpus: Sequence[Gpu], signals: Sequence[int]) -> bool:
        # Only the job at the head of the line takes any, or small jobs could starve a large one.
        line = f"line {self._job_env.get(HELD)} {sorted(gpu.identity for gpu in gpus)}"
        head, speak_at = None, time.monotonic() + _SILENT_SECONDS
        try:
            while not signals:
                head = head or _lock(line)
                if head and self._take_free(needed, gpus):
                    return True
                if speak_at and time.monotonic() > speak_at:
                    speak_at = 0.0
                    print(f"hangproof: waiting for {count_of(needed, 'free GPU')}", file=sys.stderr)
                time.sleep(_RETRY_SECONDS)
            return False
        finally:
            if head:
                head.close()

    def _take_free(self, needed: int, gpus: Sequence[Gpu]) -> bool:
        inherited = self._job_env.get(HELD, "").split(",")
        for gpu in gpus:
            lock = None if gpu.identity in inherited else _lock(f"gpu {gpu.identity}")
            self._locks += [lock] if lock else []
            self._gpus += [gpu] if lock or gpu.identity in inherited else []
            if len(self._gpus) == needed:
                return True
        self._unlock()
        return False

    def _unlock(self) -> None:
        for lock in self._locks:
            lock.close()
        self._locks, self._gpus = [], []

    def _users(self) -> set[int]:
        """The processes on our GPUs, as the driver numbers them. A container numbers them differently."""
        command = ["nvidia-smi", "--query-compute-apps=pid,gpu_uuid", "--format=csv,noheader"]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            answer = subprocess.run(command, env=self._job_env, capture_output=True, text=True, timeout=30)
            rows = [line.replace(" ", "").partition(",") for line in answer.stdout.splitlines()]
            ours = {gpu.identity.removeprefix("GPU-") for gpu in self._gpus}
            return {
                int(pid) for pid, _, uuid in rows if pid.isdecimal() and uuid.removeprefix("GPU-") in ours
            }
        return set()


def _lock(name: str) -> socket.socket | None:
    """An abstract socket name: it holds between users, needs no file, and ends with its process."""
    lock = socket.socket(socket.AF_UNIX)
    try:
        lock.bind(f"\0hangproof-{hashlib.sha256(name.encode()).hexdigest()}")
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    _locks.add(lock)
    return lock


def _forget_in_child() -> None:
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_forget_in_child)
