"""Compile the user's modules with probes, as they are loaded."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import marshal
import os
import runpy
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from hangproof.model.frames import frame_at
from hangproof.rank.patching import wrap, wrap_builtin
from hangproof.rank.paths import probes
from hangproof.rank.state import state
from hangproof.source import probes as syntax

SWITCH = "HANGPROOF_PATHS"  # 0 leaves the user's code as it is
_LARGEST_SOURCE = 1 << 20  # more than that is data

Rewrite = Callable[[ast.Module, bytes], None]


def install() -> None:
    if state.recorder and os.environ.get(SWITCH) != "0":
        with contextlib.suppress(OSError):  # a full disk
            probes.start(state.recorder)
            state.install_once(_patch_loaders)


def install_in_server() -> None:
    """For the user's modules that a fork server imports on behalf of its ranks."""
    if os.environ.get(SWITCH) != "0":
        state.install_once(probes.prepare, _patch_loaders)


def _patch_loaders() -> None:
    wrap(SourceFileLoader, "get_code", _get_code)
    wrap(runpy, "_get_code_from_file", _get_code_to_run)
    wrap_builtin(marshal, "dumps", _dumps)


def compile_with_probes(path: str, cache_tag: str = "", rewrite: Rewrite | None = None) -> CodeType | None:
    """None if the file is to be loaded in the usual way, which also reports any error in it.

    With a tag, the result is cached beside Python's own bytecode. `rewrite` makes further changes to the tree.
    """
    if not state.adds_probes or frame_at(path, 0, "").library:
        return None
    try:
        with open(path, "rb") as file:
            source = file.read(_LARGEST_SOURCE + 1)
        if len(source) > _LARGEST_SOURCE:
            return None
        cache = importlib.util.cache_from_source(path, optimization=cache_tag) if cache_tag else ""
        version = f"{path} {sys.flags.optimize} {os.stat(syntax.__file__).st_mtime_ns}"
        key = importlib.util.source_hash(os.fsencode(version) + source)
        code, ways = _read_cache(cache, key) or _compile(source, path, rewrite, cache, key)
        return probes.with_probes(code, [syntax.Way(*way) for way in ways])
    except Exception:
        return None


def _get_code(original: Callable[..., Any], loader: SourceFileLoader, name: str) -> Any:
    __tracebackhide__ = True
    is_plain = (
        type(loader) is SourceFileLoader
    )  # a subclass, such as a type checker's, compiles in its own way
    return (is_plain and compile_with_probes(loader.path, "hangproof")) or original(loader, name)


def _get_code_to_run(original: Callable[..., Any], *args: Any) -> Any:
    """For `runpy.run_path`. Before Python 3.12, the file's name comes with the code."""
    __tracebackhide__ = True
    found = original(*args)
    code = found if type(found) is CodeType else found[0]
    code = compile_with_probes(code.co_filename) or code
    return code if type(found) is CodeType else (code, *found[1:])


def _dumps(original: Callable[..., bytes], value: Any, *args: Any, **kwargs: Any) -> bytes:
    """Keras, for one, saves a function that way, and marshal takes no subclass of int."""
    __tracebackhide__ = True
    return original(probes.without_probes(value) if type(value) is CodeType else value, *args, **kwargs)


def _compile(source: bytes, path: str, rewrite: Rewrite | None, cache: str, key: bytes) -> Any:
    tree = ast.parse(source, path)
    ways = syntax.add_probes(tree)
    if rewrite:
        rewrite(tree, source)
    compiled = (compile(tree, path, "exec", dont_inherit=True), list(map(tuple, ways)))
    if cache and not sys.dont_write_bytecode:
        with contextlib.suppress(OSError):
            os.makedirs(os.path.dirname(cache), exist_ok=True)
            with open(partial := f"{cache}.{os.getpid()}", "wb") as file:  # the other ranks write it too
                file.write(key + marshal.dumps(compiled))
            os.replace(partial, cache)
    return compiled


def _read_cache(cache: str, key: bytes) -> Any:
    with contextlib.suppress(OSError, EOFError, ValueError), open(cache, "rb") as file:
        if file.read(len(key)) == key:
            return marshal.loads(file.read())
    return None
