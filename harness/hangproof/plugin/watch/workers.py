"""The suite's side of its ranks: the objects that stand for them, and whether pytest is waiting for those.

`multiprocessing` has no public way from a pool to its workers, or from a result to its pool. The private names
are the same from Python 3.8 to 3.14.
"""

from __future__ import annotations

import gc
import itertools
import subprocess
import sys
import threading
from collections.abc import Collection, Iterable, Iterator
from multiprocessing import pool, process
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from hangproof.model.history import LONG_TIMEOUT
from hangproof.model.ownership import library_of
from hangproof.model.suite import Awaits, Processes

_BETWEEN_PROCESSES = ("/multiprocessing/", "/concurrent/futures/")
_BETWEEN_THREADS = ("/threading.py", "/queue.py")
_DEEPEST, _MOST_OBJECTS = 8, 500_000


def pools_with(pids: Collection[int]) -> list[pool.Pool]:
    """Ask before the workers are killed, as a pool replaces them at once."""
    pools = (found for found in gc.get_objects() if issubclass(type(found), pool.Pool))
    return [found for found in pools if not _workers_of(found).isdisjoint(pids)]


def awaited(frame: FrameType | None, job: Processes) -> Awaits:
    """What the main thread, which is at this frame, waits for."""
    frames, ranks = _in_python_itself(frame), set(job.ranks)
    names = frames[-1].f_locals if frames else {}
    timeout, subject = names.get("timeout"), names.get("self")
    has_a_limit = isinstance(timeout, int | float) and timeout < LONG_TIMEOUT
    could_act = has_a_limit or _has_other_threads()
    if isinstance(subject, pool.ApplyResult | pool.IMapIterator):
        subject = vars(subject).get("_pool")
    if isinstance(subject, pool.Pool) and _workers_of(subject) & ranks:
        return "the job" if could_act else "only the ranks"
    is_a_handle = isinstance(subject, process.BaseProcess | subprocess.Popen)
    if is_a_handle and _pid_of(subject) not in (*job.ranks, *job.launchers):
        return "nothing"
    children = set(map(_pid_of, list(vars(process)["_children"])))
    if _is_in(frames, _BETWEEN_PROCESSES) and children and children <= ranks and not could_act:
        return "only the ranks"
    return "the job" if is_a_handle else "something" if _is_in(frames, _BETWEEN_PROCESSES[:1]) else "nothing"


def is_blocked(frame: FrameType | None) -> bool:
    """Whether it waits for another process or thread, which may be one that is dead or waits for the dead."""
    return _is_in(_in_python_itself(frame), _BETWEEN_PROCESSES + _BETWEEN_THREADS)


def is_held(pids: Collection[int], roots: Iterable[object]) -> bool:
    """Whether one of these leads to the handle of one of the processes. None of the suite's code is run."""
    level, seen = list(roots), set[int]()
    for _ in range(_DEEPEST):
        level = [found for found in level if id(found) not in seen][: _MOST_OBJECTS - len(seen)]
        seen.update(map(id, level))
        handles = (
            found for found in level if issubclass(type(found), process.BaseProcess | subprocess.Popen)
        )
        if any(_pid_of(handle) in pids for handle in handles):
            return True
        level = list({id(found): found for found in gc.get_referents(*filter(_is_data, level))}.values())
    return False


def lasting_values(test_class: type | None) -> Iterator[object]:
    """The globals of the suite's own modules, and the attributes of their classes and of this one."""
    modules = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    own = (
        names for names in modules if isinstance(file := names.get("__file__"), str) and not library_of(file)
    )
    values = [value for names in own for name, value in names.items() if not name.startswith("__")]
    values += vars(sys.modules["pytest"]).values()  # suites keep things there too
    classes = {id(value): value for value in [*values, test_class or object] if issubclass(type(value), type)}
    attributes = (vars(base).values() for each in classes.values() for base in each.__mro__)
    return itertools.chain(values, *attributes)


def _is_data(found: object) -> bool:
    """Code leads everywhere, and pytest's own objects lead to the test that has just hung."""
    kind = type(found)
    is_code = issubclass(kind, type | ModuleType | FunctionType | FrameType | CodeType)
    return not is_code and not str(kind.__module__).startswith(("_pytest", "pluggy"))


def _workers_of(found: pool.Pool) -> set[int | None]:
    return set(map(_pid_of, list(vars(found).get("_pool", ()))))


def _pid_of(handle: Any) -> int | None:
    """A process that has been closed raises for `pid`."""
    pid: int | None = getattr(vars(handle).get("_popen", handle), "__dict__", {}).get("pid")
    return pid


def _in_python_itself(frame: FrameType | None) -> list[FrameType]:
    """The innermost frames that are the standard library's, the outermost of them last."""
    frames = []
    while frame and library_of(frame.f_code.co_filename) in ("python", "hangproof"):
        if library_of(frame.f_code.co_filename) == "python":
            frames.append(frame)
        frame = frame.f_back
    return frames


def _is_in(frames: list[FrameType], places: tuple[str, ...]) -> bool:
    return any(place in frame.f_code.co_filename for frame in frames for place in places)


def _has_other_threads() -> bool:
    """Those that run the suite's code, or are set to. One of them may yet hand a rank its task."""
    frames = sys._current_frames()
    for thread in threading.enumerate():
        frame = None if thread is threading.main_thread() else frames.get(thread.ident or 0)
        if isinstance(thread, threading.Timer) and not thread.name.startswith("pytest_timeout"):
            return True
        while frame:
            if not library_of(frame.f_code.co_filename):
                return True
            frame = frame.f_back
    return False
