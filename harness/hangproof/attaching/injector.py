"""Fetch one rank's answer, and print it. Usage: python injector.py PID THREAD SECONDS

hypno borrows a thread of the rank with ptrace, and has it run some Python. If the tracer died meanwhile, the rank
would stay stopped or crash. So this is a process of its own, which no signal to hangproof reaches.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

_MOST_BYTES = 256 << 20


def main(pid: int, thread_id: int, seconds: float) -> None:
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    if os.fork():  # so it is no descendant of hangproof either, for those who kill a whole tree
        os._exit(0)
    try:
        answer = _fetch(pid, thread_id, time.monotonic() + seconds)
    except Exception as error:
        answer = json.dumps({"error": str(error).partition("\n")[0], "sizes": {}}).encode() + b"\n"
    with contextlib.suppress(OSError), open(1, "wb") as out:
        out.write(answer)


def _fetch(pid: int, thread_id: int, deadline: float) -> bytes:
    import hypno

    tempfile.tempdir = _shared_folder(pid)  # hypno puts its library there too
    with tempfile.NamedTemporaryFile(prefix="hangproof-") as file:
        os.fchown(file.fileno(), os.stat(f"/proc/{pid}").st_uid, -1)
        source = f"{Path(__file__).with_name('in_rank.py').read_text()}\nstart({file.name!r})"
        # With names of its own, as hypno runs the code among the globals of the job's `__main__`.
        hypno.inject_py(thread_id, f"exec({source!r}, {{}})")
        while time.monotonic() < deadline:
            answer = os.pread(file.fileno(), min(os.fstat(file.fileno()).st_size, _MOST_BYTES), 0)
            facts, is_whole, dumps = answer.partition(b"\n")
            if is_whole and len(dumps) == sum(json.loads(facts)["sizes"].values()):
                return answer
            time.sleep(0.01)
    return b""


def _shared_folder(pid: int) -> str:
    """One from which the rank can load a library by the same path. A rank in a container has other folders."""
    for folder in (tempfile.gettempdir(), "/tmp", "/dev/shm", os.readlink(f"/proc/{pid}/cwd")):
        with contextlib.suppress(OSError):
            status = os.stat(folder)
            is_open = status.st_uid == os.stat(f"/proc/{pid}").st_uid or status.st_mode & 0o001
            is_usable = (
                is_open and os.access(folder, os.W_OK) and not os.statvfs(folder).f_flag & os.ST_NOEXEC
            )
            if is_usable and os.path.samefile(folder, f"/proc/{pid}/root{folder}"):
                return folder
    raise OSError("it shares no folder with hangproof. If it is in a container, run hangproof in there")


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
