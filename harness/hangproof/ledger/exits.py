"""How a watched rank ended. Its parent is the launcher, not us, so both leave notes in a file for its pid."""

from __future__ import annotations

import functools
import os
import signal
import time

from hangproof.ledger import plain_files

STATUS = "status"  # its exit status, or minus a signal. The last one counts
STOPPED = "stopped"  # when its launcher told it to stop
STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGKILL)  # how launchers do that


@functools.lru_cache(maxsize=1)
def host() -> str:
    """The same for all processes that can see each other's pids."""
    try:
        with open("/proc/sys/kernel/random/boot_id") as boot:
            return f"{boot.read(8)}{os.stat('/proc/self/ns/pid').st_ino:x}"
    except OSError:
        return os.uname().nodename


def path(folder: str, pid: int) -> str:
    return os.path.join(folder, f"{host()}-{pid}.exit")


def add(folder: str, pid: int, what: str, value: float | None = None) -> bool:
    """Return whether the process is a rank: no other has a file."""
    try:
        fd = os.open(path(folder, pid), os.O_WRONLY | os.O_APPEND)
        try:
            os.write(fd, f"{what} {time.time() if value is None else value}\n".encode())
        finally:
            os.close(fd)
    except OSError:
        return False
    return True


def read(folder: str, pid: int) -> tuple[int | None, float]:
    """The exit status if anyone saw it, and when the rank was told to stop, or 0."""
    try:
        lines = plain_files.read(path(folder, pid), 1 << 16).decode().split("\n")[:-1]
        notes = [line.split() for line in lines]
        statuses = [int(value) for what, value in notes if what == STATUS]
        stops = [float(value) for what, value in notes if what == STOPPED]
    except (OSError, ValueError):
        return None, 0.0
    return statuses[-1] if statuses else None, min(stops, default=0.0)
