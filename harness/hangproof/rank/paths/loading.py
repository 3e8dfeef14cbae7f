"""Compile the user's modules with probes, as they are loaded."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import marshal
import os
import sys
from collections.abc import Callable
from importlib.machinery import SourceFileLoader
from types import CodeType
from typing import Any

from hangproof.model.frames import frame_at
from hangproof.rank.patching import wrap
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
            wrap(SourceFileLoader, "get_code", _get_code)


def compile_with_probes(path: str, cache_tag: str = "", rewrite: Rewrite | None = None) -> CodeType | None:
    """None if the file is to be loaded in the usual way, which also reports any error in it.

    With a tag, the result is cached beside Python's own bytecode. `rewrite` makes further changes to the tree.
    """
    if state.paths is None or frame_at(path, 0, "").library:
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
