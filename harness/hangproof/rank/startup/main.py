"""A rank's life: run the target as `python -u` would, and record how it ended."""

from __future__ import annotations

import builtins
import importlib
import importlib.machinery
import importlib.util
import operator
import os
import pickle
import runpy
import signal
import sys
import zipfile
from types import ModuleType, TracebackType
from typing import Any, NamedTuple

from hangproof.ledger import records
from hangproof.model import ownership
from hangproof.model.frames import frame_at
from hangproof.model.job import Function, Module, Script, Target
from hangproof.rank import watched
from hangproof.rank.paths import loading
from hangproof.rank.startup import attach, own_store, returned
from hangproof.rank.state import state

_launcher: list[ModuleType] = []  # the former `__main__`, which is still running us


class Assignment(NamedTuple):
    target: Target
    rank: int | None  # None for a watched test, which starts the ranks
    world_size: int
    ledgers: str


def is_inside_rank() -> bool:
    """Whether hangproof launched this process as a rank."""
    return state.was_launched_as_rank


def record_failure(error: BaseException) -> None:
    """Record an exception as the one that ends this rank, for a caller that catches it, as pytest does."""
    if state.recorder:
        state.recorder.failed(error)


def run(assignment: Assignment) -> int:
    """Run the target. Return the exit status, or minus the signal that the process should die of."""
    if assignment.rank is None:
        watched.begin()
    else:
        state.was_launched_as_rank = True
        attach.enter_sandbox(assignment.ledgers)
        attach.open_ledger(assignment.ledgers, assignment.rank, assignment.world_size)
        attach.answer_for_threads()
        state.install_once(loading.install)
    attach.install_hooks()
    try:
        _run_target(assignment.target, assignment.rank)
        return 0
    except BaseException as error:
        if state.recorder:
            state.recorder.failed(error)
        return _report(error)
    finally:
        if state.recorder:
            state.recorder.note(records.EXITING)


def run_spawned(fd: int) -> None:
    """The entry point of a rank that is a new interpreter, and exits as one."""
    with open(fd, "rb") as file:
        assignment = pickle.load(file)
    status = run(assignment)
    if status < 0:
        sys.excepthook = lambda *_: None  # it has been printed
        raise KeyboardInterrupt
    sys.exit(status)


def _run_target(target: Target, rank: int | None) -> None:
    main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    _launcher.append(sys.modules["__main__"])
    sys.modules["__main__"] = main
    if "__mp_main__" in sys.modules:
        sys.modules["__mp_main__"] = main
    if isinstance(target, Script):
        _run_script(target, main)
    elif isinstance(target, Module):
        sys.argv = ["-m", *target.args]
        sys.orig_argv = [sys.executable, "-u", "-m", target.name, *target.args]
        _put_first(os.getcwd())
        ownership.run_as_module(target.name)
        runpy._run_module_as_main(target.name)  # type: ignore[attr-defined]
    else:
        _run_function(target, rank)


def _put_first(folder: str) -> None:
    if getattr(sys.flags, "safe_path", False):
        return
    sys.path.insert(0, folder)
    # A `random.py` beside the script wins under torchrun, although we have imported the real one.
    for name in modules_in(folder) - {"hangproof"}:
        spec = getattr(sys.modules.get(name), "__spec__", None)
        if spec and spec.has_location:
            del sys.modules[name]


def modules_in(folder: str) -> set[str]:
    """The names that can be imported from this folder."""
    try:
        names = os.listdir(folder)
    except OSError:
        return set()
    packages = {
        n for n in names if n.isidentifier() and os.path.isfile(os.path.join(folder, n, "__init__.py"))
    }
    return packages | {name[:-3] for name in names if name.endswith(".py") and not name.startswith("__")}


def _run_script(script: Script, main: ModuleType) -> None:
    sys.argv = [script.path, *script.args]
    sys.orig_argv = [sys.executable, "-u", *sys.argv]
    path = os.path.join(os.getcwd(), script.path)
    ownership.run_as_script(path)
    if os.path.isdir(path) or zipfile.is_zipfile(path):
        sys.path.insert(0, path)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
        return
    _put_first(os.path.dirname(os.path.realpath(path)))
    loader: Any
    if path.endswith(".pyc"):
        loader = importlib.machinery.SourcelessFileLoader("__main__", path)
        code = loader.get_code("__main__")
    else:
        loader = importlib.machinery.SourceFileLoader("__main__", path)
        code = loading.compile_with_probes(path) or loader.source_to_code(loader.get_data(path), path)
    vars(main).update(__file__=path, __cached__=None, __loader__=loader, __annotations__={})
    exec(code, vars(main))


def _run_function(target: Function, rank: int | None) -> None:
    if rank is not None:
        own_store.install()
    sys.argv = [target.main_file or target.file or "-c"]
    sys.path[:] = target.sys_path
    ownership.run_as_script(target.file or sys.argv[0])
    if target.main_file:
        # Under another name, as multiprocessing does it, so that the `__main__` guard stays shut.
        sys.modules["__main__"] = _load("__mp_main__", target.main_file)
    module = sys.modules["__main__"] if target.module == "__main__" else _import(target)
    function, pid = operator.attrgetter(target.qualname)(module), os.getpid()
    value = function(*pickle.loads(target.pickled_args))
    # A child that the function has forked may return from it too.
    if target.results and rank is not None and value is not None and os.getpid() == pid:
        returned.save(value, target.results, rank)


def _import(target: Function) -> ModuleType:
    try:
        spec = importlib.util.find_spec(target.module)
    except (ImportError, ValueError):
        spec = None
    if target.file and (spec is None or spec.origin != target.file):
        # pytest imports test files from outside sys.path. pickle imports a class's top package, so there must be one.
        package, dot, _ = target.module.partition(".")
        if dot and package not in sys.modules and importlib.util.find_spec(package) is None:
            sys.modules[package] = ModuleType(package)
        return _load(target.module, target.file)
    return importlib.import_module(target.module)


def _load(name: str, file: str) -> ModuleType:
    loader = importlib.machinery.SourceFileLoader(name, file)
    spec = importlib.util.spec_from_file_location(name, file, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    if name == "__mp_main__":
        module.__spec__ = None
    return module


def _report(error: BaseException) -> int:
    """Print an uncaught exception as Python would, and return the exit status."""
    if isinstance(error, SystemExit):
        if error.code is None or isinstance(error.code, int):
            return (error.code or 0) & 0xFF
        print(error.code, file=sys.stderr)
        return 1
    error.__traceback__ = _skip_our_frames(error.__traceback__)
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    except SystemExit as requested:
        return _report(requested)
    except Exception:
        sys.__excepthook__(type(error), error, error.__traceback__)
    return -signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1


def _skip_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    kept: list[TracebackType] = []
    while traceback:
        if frame_at(traceback.tb_frame.f_code.co_filename, 0, "").library != "hangproof":
            kept.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(kept):
        entry.tb_next, traceback = traceback, entry
    return traceback
