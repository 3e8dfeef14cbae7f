"""Apply a function to untrusted files in child processes, whose memory and CPU time are limited."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import os
import pickle
import resource
import signal
from collections.abc import Callable, Generator, Sequence
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, TypeVar

_Result = TypeVar("_Result")
MOST_SECONDS = 2.0  # of CPU, for one file
_MOST_BYTES = 512 << 20  # beyond what the parent has
_MOST_WORKERS = 8


def confined_map(function: Callable[[Path], _Result], files: Sequence[Path]) -> Generator[_Result | None]:
    """The results in order, with None where the function raised, crashed or passed a limit."""
    count = min(len(os.sched_getaffinity(0)), _MOST_WORKERS, len(files))
    workers: dict[int, _Worker] = {}
    try:
        for index in range(len(files)):
            try:
                for first in range(index, min(index + count, len(files))):
                    if first % count not in workers:
                        workers[first % count] = _Worker(function, files[first::count])
                yield workers[index % count].next_result()
            except (OSError, EOFError, pickle.UnpicklingError):  # it has died, or could not be started
                if worker := workers.pop(index % count, None):
                    worker.stop()
                yield None
    finally:
        for worker in workers.values():
            worker.stop()


class _Worker:
    def __init__(self, function: Callable[[Path], object], files: Sequence[Path]) -> None:
        ours, theirs = os.pipe()
        self._pipe = os.fdopen(ours, "rb")
        with os.fdopen(theirs, "wb") as pipe:
            self._pid = os.fork()
            if not self._pid:
                self._pipe.close()  # so that a write fails once the parent is gone
                _serve(function, files, pipe)
        # One for all results: it remembers their objects, so what they share stays shared and is sent once.
        self.next_result: Callable[[], Any] = pickle.Unpickler(self._pipe).load

    def stop(self) -> None:
        self._pipe.close()
        with contextlib.suppress(ProcessLookupError, ChildProcessError):  # SIGCHLD may be ignored
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def _serve(function: Callable[[Path], object], files: Sequence[Path], pipe: BinaryIO) -> NoReturn:
    try:
        _confine()
        results = pickle.Pickler(pipe, pickle.HIGHEST_PROTOCOL)
        for file in files:
            signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
            try:
                result = function(file)
            except Exception:
                result = None
            results.dump(result)
            pipe.flush()
    finally:
        os._exit(0)


def _confine() -> None:
    gc.disable()
    faulthandler.disable()
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # a handler in Python would wait for the C code to return
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pages = int(Path("/proc/self/statm").read_text().split()[0])
    limits = [pages * resource.getpagesize() + _MOST_BYTES, *resource.getrlimit(resource.RLIMIT_AS)]
    lowest = min(limit for limit in limits if limit != resource.RLIM_INFINITY)
    resource.setrlimit(resource.RLIMIT_AS, (lowest, lowest))
