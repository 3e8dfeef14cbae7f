"""Find, in a rank, which of its imports a fork server could have made for it.

A module qualifies if its import leaves nothing that a fork would lose or share, if it owes nothing to this one test,
and if the same holds for all that it imports. preload_list.py is the other end, in pytest's own process.
"""

from __future__ import annotations

import builtins
import contextlib
import ctypes
import importlib.util
import itertools
import os
import pickle
import signal
import stat
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from typing import Any

from _pytest.assertion.rewrite import AssertionRewritingHook

from hangproof.launch.environment import OF_ONE_JOB
from hangproof.model.job import Import
from hangproof.model.ownership import library_of
from hangproof.plugin.request import FoundImports
from hangproof.rank.forkserver import environ, modules, threads
from hangproof.rank.patching import patched
from hangproof.rank.startup import forked

__tracebackhide__ = True

_TEST = ""  # stands for the code that is in no import: pytest, and the test's own module
_OF_ONE_TEST = OF_ONE_JOB | {"PYTEST_CURRENT_TEST"}
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD, signal.SIGUSR1, signal.SIGUSR2)


def is_listed(name: str, packages: Sequence[str]) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)


class ImportWatch:
    def __init__(self, left_out: Sequence[str]) -> None:
        """`left_out` are modules and packages that must not qualify."""
        self._left_out = left_out
        self._loaded: dict[str, Import] = {}  # in the order in which they started
        self._stack = [_TEST]
        self._unfit = {_TEST: ""}  # each with why, unless that goes without saying
        self._needed_by: defaultdict[str, set[str]] = defaultdict(set)
        self._effects: list[str] = []  # so far. An import has those of the ones that it makes, too
        self._own: set[str] = set()  # the user's modules
        self._changed_by: dict[str, str] = {}  # for each variable, the module that changed it
        self._env = dict(os.environ)
        self._is_inherited = forked.loaded_by_now()
        self._dtype = _default_dtype()

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if environ.NO_CUDA_DRIVER not in os.environ:  # as in a server
                os.environ[environ.NO_CUDA_DRIVER] = "1"
                undo.callback(os.environ.pop, environ.NO_CUDA_DRIVER, None)
            undo.enter_context(environ.watched(self._read, self._written, self._depend_on_process))
            # No public hook sees a module's code end, or an import of one that is loaded already.
            bootstrap = sys.modules["importlib._bootstrap"]
            undo.enter_context(patched(bootstrap, "_load_unlocked", self._load))
            undo.enter_context(patched(bootstrap, "_gcd_import", self._import_module))
            undo.enter_context(patched(builtins, "__import__", self._import_statement))
            for name in ("getpid", "urandom"):  # which also stand for `mkdtemp` and `uuid4`
                undo.enter_context(patched(os, name, self._ask_process))
            yield

    def found(self) -> FoundImports:
        unfit = list(self._unfit)
        for name in unfit:
            unfit += self._needed_by.pop(name, ())
        names = self._loaded.keys() - unfit
        return FoundImports(
            [
                _as_it_still_is(module)
                for name, module in self._loaded.items()
                if name in names and _is_importable(name)
            ],
            {name: why for name, why in self._unfit.items() if why and name in self._loaded},
        )

    def _load(self, original: Callable[..., Any], spec: ModuleSpec) -> Any:
        name, file = spec.name, spec.origin if spec.has_location else None
        self._loaded[name] = Import(name, file)
        self._needed_by[name].add(self._stack[-1])
        if parent := name.rpartition(".")[0]:
            self._depend(name, parent)
        if is_own := bool(file and not library_of(file)):
            self._own.add(name)
        if is_listed(name, self._left_out) or (is_own and isinstance(spec.loader, AssertionRewritingHook)):
            self._unfit[name] = ""
        elif is_own and _default_dtype() != self._dtype:
            self._unfit[name] = "is imported under another default dtype"
        known, threads_before, files_before, before = (
            len(self._effects),
            threads.running(),
            _open_files(),
            _state(is_own),
        )
        self._stack.append(name)
        try:
            module = original(spec)
            if is_own:
                self._loaded[name] = Import(name, file, modules.checksums(name))
            return module
        except BaseException:
            del self._loaded[name]  # its importer may go on without it, and would do so in a server too
            raise
        finally:
            self._stack.pop()
            effects = [effect for effect, value in _state(is_own).items() if before.get(effect) != value]
            effects += ["keeps a file or a socket open"] * _has_opened(files_before)
            effects += ["starts a thread"] * threads.started_since(threads_before)
            if effects:
                own = [effect for effect in effects if effect not in self._effects[known:]]
                self._unfit.setdefault(name, own[0] if own else "")
                self._effects += own

    def _import_statement(
        self,
        original: Callable[..., Any],
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Any = (),
        level: int = 0,
    ) -> Any:
        try:
            return original(name, globals, locals, fromlist, level)
        finally:
            self._note_import(
                name, (globals or {}).get("__package__") if level else None, level, fromlist or ()
            )

    def _import_module(
        self, original: Callable[..., Any], name: str, package: str | None = None, level: int = 0
    ) -> Any:
        try:
            return original(name, package, level)
        finally:
            self._note_import(name, package, level, ())

    def _note_import(self, name: str, package: str | None, level: int, members: Sequence[str]) -> None:
        if (importer := self._stack[-1]) == _TEST:
            return
        with contextlib.suppress(ImportError):
            name = importlib.util.resolve_name("." * level + name, package)
        for each in (name, *(f"{name}.{member}" for member in members)):
            self._depend(importer, each)

    def _depend(self, importer: str, name: str) -> None:
        if name in self._loaded:
            self._needed_by[name].add(importer)
        elif name in sys.modules and self._was_put_there(name):
            self._unfit.setdefault(importer, f"imports {name}, which the tests have put in sys.modules")

    def _was_put_there(self, name: str) -> bool:
        """As a mock is, or a test's module by pytest. A package may well make up modules of its own."""
        if self._is_inherited(name):
            return False
        package = name.partition(".")[0]
        is_known = self._is_inherited(package) or package in self._loaded
        return not is_known or isinstance(_loader_of(name), AssertionRewritingHook)

    def _read(self, variable: str) -> None:
        if variable in _OF_ONE_TEST or self._changed_by.get(variable) == _TEST:
            self._unfit.setdefault(self._stack[-1], f"reads {variable}")
        elif variable in self._changed_by:
            self._needed_by[self._changed_by[variable]].add(self._stack[-1])

    def _written(self, variable: str, value: str | None) -> None:
        if value is None or variable in _OF_ONE_TEST:
            self._unfit.setdefault(self._stack[-1], f"changes {variable}")
        if value != self._env.get(variable):
            self._changed_by[variable] = self._stack[-1]

    def _ask_process(self, original: Callable[..., Any], *args: Any) -> Any:
        callers = [frame for frame, _ in itertools.islice(traceback.walk_stack(sys._getframe(2)), 3)]
        is_forgotten = callers[0].f_globals.get("__name__", "").startswith(("hangproof.", "logging"))
        # `tempfile.gettempdir` makes a file only to try the folder.
        if not is_forgotten and callers[-1].f_code.co_name != "_get_default_tempdir":
            self._depend_on_process(f"calls os.{original.__name__}")
        return original(*args)

    def _depend_on_process(self, why: str = "reads the whole environment") -> None:
        """Libraries are written to be forked, and keep no pid or the like that matters. The user's code may."""
        if self._stack[-1] in self._own:
            self._unfit.setdefault(self._stack[-1], why)


def _as_it_still_is(module: Import) -> Import:
    """Other modules may have changed its globals since, and a server does not import them all."""
    return module._replace(values=module.values and module.values & modules.checksums(module.name))


def _is_importable(name: str) -> bool:
    """A package that failed to load may have left modules behind."""
    return not name or (name in sys.modules and _is_importable(name.rpartition(".")[0]))


def _loader_of(name: str) -> object:
    with contextlib.suppress(Exception):  # `getattr` would wake a lazy module
        return vars(sys.modules[name])["__spec__"].loader
    return None


def _state(is_own: bool) -> dict[str, object]:
    """What an import must leave as it is, by the words for changing it."""
    torch = sys.modules["torch"]
    return {
        "starts CUDA": torch.cuda.is_initialized(),
        "starts a process": _has_children(),
        "sets a signal handler": [signal.getsignal(number) for number in _SIGNALS],
        "sets the default dtype": _default_dtype(),
        "changes the working folder": os.getcwd(),
        "sets a seed": torch.initial_seed(),
        "uses a global random generator": list(_generators()) if is_own else None,
    }


def _default_dtype() -> object:
    return sys.modules["torch"].get_default_dtype()


def _generators() -> Iterator[object]:
    yield sys.modules["random"].getstate()
    state = sys.modules["torch"].get_rng_state()
    yield ctypes.string_at(state.data_ptr(), state.numel())
    if get_state := getattr(sys.modules.get("numpy.random"), "get_state", None):
        yield pickle.dumps(get_state(legacy=False))


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _open_files() -> set[int]:
    numbers = set(map(int, os.listdir("/proc/self/fd")))
    return {number for number in numbers if os.path.lexists(f"/proc/self/fd/{number}")}  # not the listing's


def _has_opened(before: set[int]) -> bool:
    """All ranks would share such a file or socket. Devices, such as /dev/null and NVML's, have no position."""
    for number in _open_files() - before:
        with contextlib.suppress(OSError):
            if not stat.S_ISCHR(os.fstat(number).st_mode):
                return True
    return False
