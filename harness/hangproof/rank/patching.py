"""Put our code into a job without the job, or Dynamo, noticing."""

from __future__ import annotations

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.machinery import ModuleSpec
from types import CodeType, FunctionType, ModuleType
from typing import Any


def wrap(owner: Any, name: str, around: Callable[..., Any]) -> None:
    """Route `owner.name` through `around(original, ...)`, if this release has it."""
    original = getattr(owner, name, None)
    if original is None:
        return

    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return around(original, *args, **kwargs)

    hide_from_dynamo(around, wrapper)
    setattr(owner, name, functools.wraps(original)(wrapper))


@contextlib.contextmanager
def patched(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """As `wrap`, for a while. Whoever has taken a reference meanwhile gets the original's behaviour afterwards."""
    original, is_inherited, is_over = getattr(owner, name), name not in vars(owner), False

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return original(*args, **kwargs) if is_over else around(original, *args, **kwargs)

    setattr(owner, name, wrapper)
    try:
        yield
    finally:
        is_over = True
        if vars(owner).get(name) is wrapper:
            delattr(owner, name) if is_inherited else setattr(owner, name, original)


def wrap_builtin(module: ModuleType, name: str, around: Callable[..., Any]) -> None:
    """As `wrap`, but the result does not bind as a method when a class keeps it, and still pickles."""
    setattr(module, name, WrappedBuiltin(module, name, around))


class WrappedBuiltin:
    def __init__(self, module: ModuleType, name: str, around: Callable[..., Any]) -> None:
        self._original, self._around, self._name = getattr(module, name), around, name
        functools.update_wrapper(self, self._original)
        self.__module__ = module.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._name


def hide_from_dynamo(*functions: Any, callees: bool = False) -> None:
    """Tell Dynamo to skip these functions. It compiles any Python frame that runs inside a compiled call."""
    torch = sys.modules.get("torch")
    frames = getattr(getattr(getattr(torch, "_C", None), "_dynamo", None), "eval_frame", None)
    if frames is None:
        return
    for code in (code for function in functions for code in _codes(function.__code__)):
        if hasattr(frames, "set_code_exec_strategy"):
            skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip if callees else default))
        elif hasattr(frames, "skip_code"):  # older releases; this may go with the last of them
            frames.skip_code(code)


def hide_modules_from_dynamo(*modules: ModuleType) -> None:
    for module in modules:
        own = [
            value for value in vars(module).values() if getattr(value, "__module__", "") == module.__name__
        ]
        members = [member for value in own if isinstance(value, type) for member in vars(value).values()]
        functions = [getattr(value, "__wrapped__", value) for value in own + members]
        hide_from_dynamo(*(f for f in functions if isinstance(f, FunctionType)), callees=True)


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(inner for c in code.co_consts if isinstance(c, CodeType) for inner in _codes(c))]


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Run `action` once the module has been imported, now if it already is."""
    module = sys.modules.get(name)
    spec = getattr(module, "__spec__", None)
    if module and spec and getattr(spec, "_initializing", False):  # it is what imported torch
        _after_initializing(spec, lambda: action(sys.modules[name]) if name in sys.modules else None)
    elif module:
        action(module)
    else:
        _WATCHER.actions.setdefault(name, []).append(action)
        if _WATCHER not in sys.meta_path:
            sys.meta_path.insert(0, _WATCHER)


def _after_initializing(spec: ModuleSpec, action: Callable[[], object]) -> None:
    """Run `action` when a module whose loader is running is complete.

    CPython has no hook for that, but clearing `_initializing` is the last thing that its import system does.
    """
    before = type(spec)

    class Watched(before):  # type: ignore[misc,valid-type]
        def __setattr__(self, name: str, value: object) -> None:
            if name == "_initializing" and not value:
                object.__setattr__(self, "__class__", before)
                setattr(self, name, value)
                action()
            else:
                super().__setattr__(name, value)

    spec.__class__ = Watched


class _ImportWatcher:
    """A finder on `sys.meta_path` that finds nothing itself, and learns when modules have been loaded."""

    def __init__(self) -> None:
        self.actions: dict[str, list[Callable[[ModuleType], None]]] = {}
        self._finding: set[str] = set()

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname not in self.actions or fullname in self._finding:
            return None
        self._finding.add(fullname)
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._finding.discard(fullname)
        if spec is not None and spec.loader is not None:
            spec.loader = _NotifyingLoader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, loader: Any, watcher: _ImportWatcher) -> None:
        self._loader, self._watcher = loader, watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        module.__loader__ = self._loader
        if module.__spec__:
            module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for action in self._watcher.actions.pop(name, []):
            when_imported(name, action)


_WATCHER = _ImportWatcher()
