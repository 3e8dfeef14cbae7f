"""Run a command beside a job, on what CPU time is spare, and leave nothing of it.

A *keeper* stands between the supervisor and the command. When either of them ends, it kills all that the command
has started, and removes its scratch folder. It has the usual priority, so that it gets to do that on a busy machine.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from typing import NoReturn

import psutil

from hangproof.model.job import STOP_SIGNALS
from hangproof.rank.anonymous import anonymous_file
from hangproof.rank.forkserver import processes, protocol

STOPPED = 125  # the keeper's status if a signal has ended the command before it could succeed or fail
# A scheduler may send these to every process.
_ENDING = (*STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)


class IdleCommand:
    """The supervisor's end. The command also stops when the thread that made this does."""

    def __init__(self, argv: Sequence[str], env: Mapping[str, str], scratch: str, lock: int) -> None:
        """`scratch` exists for as long as the command runs, and the descriptor `lock` stays open as long."""
        self._log = open(anonymous_file("hangproof-idle"), "rb")  # noqa: SIM115
        # The command's variables may be meant for another Python than the keeper's.
        order = protocol.in_memory_file((list(argv), dict(env), scratch))
        try:
            self._keeper = subprocess.Popen(
                protocol.python_calling(__name__, f"keep({os.getpid()})"),
                stdin=order,
                stdout=self._log,
                stderr=self._log,
                pass_fds=[lock],
                start_new_session=True,  # a kill of our process group must leave it to clean up
            )
        finally:
            os.close(order)

    def status(self) -> int | None:
        """None while it runs, and above 128 if it has crashed."""
        return self._keeper.poll()

    def last_line(self) -> str:
        end = os.fstat(self._log.fileno()).st_size
        said = os.pread(self._log.fileno(), 4096, max(end - 4096, 0))
        return said.decode(errors="replace").strip().rpartition("\n")[2]

    def stop(self) -> None:
        self._keeper.terminate()

    def close(self, seconds: float) -> None:
        """Stop it, and give its processes that long to die. If they need longer, the keeper sees to them."""
        self.stop()
        reaper = threading.Thread(target=self._keeper.wait, name="hangproof-idle", daemon=True)
        reaper.start()
        reaper.join(seconds)
        self._log.close()


def keep(supervisor: int) -> NoReturn:
    """Be the keeper."""
    awaited = {signal.SIGCHLD, *_ENDING}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    processes.die_with(supervisor, signal.SIGTERM)
    processes.adopt_orphans()
    argv, env, scratch = pickle.load(sys.stdin.buffer)
    status, keeper = None, os.getpid()
    try:
        os.mkdir(scratch)
        command = subprocess.Popen(
            argv,
            env=env,
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            preexec_fn=lambda: _stand_back(keeper),
        )
        while status is None and signal.sigwait(awaited) == signal.SIGCHLD:
            status = command.poll()
    finally:
        _kill_descendants()
        shutil.rmtree(scratch, ignore_errors=True)
    os._exit(STOPPED if status is None or -status in _ENDING else 128 - status if status < 0 else status)


def _stand_back(keeper: int) -> None:
    """Come last for the CPU and the disk, and first for the out-of-memory killer. A sandbox may refuse any of it."""
    processes.die_with(keeper)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.nice(19)
    with contextlib.suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
    with contextlib.suppress(OSError, psutil.Error):
        psutil.Process().ionice(psutil.IOPRIO_CLASS_IDLE)
    # With autogroups, Linux shares the CPU between sessions, and a priority counts only within one.
    _set("/proc/self/autogroup", 19)
    _set("/proc/self/oom_score_adj", 1000)


def _kill_descendants() -> None:
    while left := processes.descendants():
        for pid in left:
            processes.send(pid, signal.SIGKILL)
        for pid in left:  # dying takes CPU time too
            _set(f"/proc/{pid}/autogroup", 0)
            with contextlib.suppress(OSError):
                os.sched_setscheduler(pid, os.SCHED_OTHER, os.sched_param(0))
        with contextlib.suppress(ChildProcessError):
            os.wait()


def _set(path: str, value: int) -> None:
    with contextlib.suppress(OSError), open(path, "w") as file:
        file.write(str(value))
