"""Whether a thread could go on to make a collective, judged by the code and the objects that it holds.

The job's own functions are followed through the globals that they name. Libraries are not read: one that is
built on torch may communicate, and any other only by calling something that it was given. When in doubt the
answer is yes, which costs only a proof. None of the job's code is run.
"""

from __future__ import annotations

import gc
import inspect
import io
import re
import sys
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

from hangproof.model.frames import frame_at

_MAX_OBJECTS = 50_000
_COMMUNICATING_MODULES = ("torch.distributed", "torch.nn.parallel", "torch._C._distributed")
_COMMUNICATING_ATTRIBUTES = frozenset({"distributed", "backward"})  # of `torch`, and of a loss under DDP
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_PLAIN_DATA = (str, bytes, int, float, type(None), CodeType, io.IOBase)
_CONTAINERS = (list, tuple, set, frozenset, dict)


def may_make_a_call(stack: list[FrameType]) -> bool:
    try:
        return _Search(stack).finds_a_call()
    except Exception:  # the job may change an object while we look at it
        return True


class _Search:
    def __init__(self, stack: list[FrameType]) -> None:
        # Each object, and whether the job's own code holds it, and so may call any of its methods.
        self._todo: list[tuple[Any, bool]] = []
        self._seen: set[tuple[int, bool]] = set()
        self._stack = stack
        self._running = {_package_of(frame.f_globals.get("__name__")) for frame in stack}
        self._built_on_torch: dict[str, bool] = {}

    def finds_a_call(self) -> bool:
        # The code first, as before Python 3.13 reading a frame's variables keeps them alive a little longer.
        if any(self._follow_code(frame.f_code, frame.f_globals) for frame in self._stack) or self._drain():
            return True
        for frame in self._stack:
            self._add_variables(frame)
        return self._drain()

    def _drain(self) -> bool:
        while self._todo:
            value, is_own = self._todo.pop()
            if len(self._seen) > _MAX_OBJECTS or self._visit(value, is_own):
                return True
        return False

    def _add(self, values: Iterable[Any], is_own: bool) -> None:
        for value in values:
            if not issubclass(type(value), _PLAIN_DATA) and (id(value), is_own) not in self._seen:
                self._seen.add((id(value), is_own))
                self._todo.append((value, is_own))

    def _add_variables(self, frame: FrameType) -> None:
        if frame.f_code.co_flags & inspect.CO_OPTIMIZED and not _is_hangproof(frame.f_globals):
            self._add(list(frame.f_locals.values()), _is_own(frame.f_globals))

    def _visit(self, value: Any, is_own: bool) -> bool:
        """Return whether the object itself communicates, and add those that it leads to."""
        kind = type(value)
        if kind is FrameType:  # of a generator or a coroutine, before Python 3.11
            self._add_variables(value)
            return self._follow_code(value.f_code, value.f_globals)
        if kind is FunctionType:
            # Each Thread keeps the handler of uncaught exceptions, and pytest's leads to every test.
            if value.__globals__.get("__name__") != "threading":
                self._add([value.__closure__, value.__defaults__, value.__kwdefaults__], is_own)
            return self._follow_code(value.__code__, value.__globals__)
        if issubclass(kind, ModuleType):
            namespace = _namespace_of(value)
            if _is_own(namespace):
                self._add([item for name, item in list(namespace.items()) if name[:2] != "__"], True)
            return self._communicates(namespace.get("__name__"))
        if issubclass(kind, type):
            return self._visit_class(value, is_own)
        if kind is BuiltinFunctionType:
            return self._communicates(value.__module__)
        if kind in _CONTAINERS and len(value) > _MAX_OBJECTS:
            return True
        if kind is MethodType:
            self._add([value.__func__], is_own)
            self._add([value.__self__], is_own or self._is_foreign(type(value.__self__)))
            return False
        self._add([kind], is_own)
        if _package_of(kind.__module__) != "logging" and (is_own or not self._is_foreign(kind)):
            self._add(gc.get_referents(value), is_own)
        return False

    def _visit_class(self, kind: type, is_own: bool) -> bool:
        module = sys.modules.get(kind.__module__)
        if module is not None and not _is_own(_namespace_of(module)):
            return is_own and self._communicates(kind.__module__)
        self._add([*vars(kind).values(), *kind.__bases__], True)
        return False

    def _follow_code(self, code: CodeType, namespace: dict[str, Any]) -> bool:
        if not _is_own(namespace):
            return self._communicates(namespace.get("__name__"))
        names = set(_names_in(code))
        self._add([namespace[name] for name in names if name in namespace], True)
        self._add([sys.modules[name] for name in names if name in sys.modules], True)  # a local import
        return not names.isdisjoint(_COMMUNICATING_ATTRIBUTES)

    def _is_foreign(self, kind: type) -> bool:
        """Whether it is of a library that is not running on this thread, which a library only passes around."""
        module = sys.modules.get(kind.__module__)
        namespace = _namespace_of(module) if module else {}
        is_installed = _INSTALLED.search(str(namespace.get("__file__"))) or _is_hangproof(namespace)
        return bool(is_installed) and _package_of(kind.__module__) not in self._running

    def _communicates(self, module: object) -> bool:
        """Whether a library's module may make a call by itself."""
        package = _package_of(module)
        if package in ("torch", "hangproof"):
            return str(module).startswith(_COMMUNICATING_MODULES)
        if package not in self._built_on_torch:
            namespaces = [_namespace_of(m) for n, m in list(sys.modules.items()) if _package_of(n) == package]
            self._built_on_torch[package] = any(not _is_own(n) and _imports_torch(n) for n in namespaces)
        return self._built_on_torch[package]


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _names_in(constant)


def _namespace_of(module: object) -> dict[str, Any]:
    """Without `vars`, which would make a lazy module load."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def _package_of(module: object) -> str:
    return str(module).partition(".")[0]


def _is_hangproof(namespace: dict[str, Any]) -> bool:
    return _package_of(namespace.get("__name__")) == "hangproof"


def _is_own(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of the job's own code: a script, a notebook, or a module that is not installed."""
    file = namespace.get("__file__")
    if type(file) is not str:
        return namespace.get("__name__") in (None, "__main__")
    return not _INSTALLED.search(file) and not frame_at(file, 0, "").library


def _imports_torch(namespace: dict[str, Any]) -> bool:
    for value in list(namespace.values()):
        kind = type(value)
        is_defined = kind is FunctionType or issubclass(kind, type)
        if _package_of(value.__module__ if is_defined else _namespace_of(value).get("__name__")) == "torch":
            return True
    return False
