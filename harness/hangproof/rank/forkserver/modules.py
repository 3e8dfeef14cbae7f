"""Find out about a module without running its code. The supervisor may ask this of another Python than its own."""

from __future__ import annotations

import importlib.util
import json
import sys
import zlib
from types import FunctionType, ModuleType
from typing import NamedTuple


class Location(NamedTuple):
    file: str | None  # None for a built-in module or a namespace package
    is_package: bool


def locate(name: str) -> Location | None:
    spec = importlib.util.find_spec(name)
    if spec is None:
        return None
    return Location(spec.origin if spec.has_location else None, bool(spec.submodule_search_locations))


def checksums(name: str) -> frozenset[tuple[str, int]]:
    """One for each global of a loaded module: of a plain value, of where a function is from, or else of the type."""

    def describe(value: object) -> str:
        if value is None or type(value) in (bool, float, str):
            return ascii(value)
        if type(value) is int:
            return hex(value)  # which has no limit on its digits
        return value.__code__.co_filename if type(value) is FunctionType else type(value).__name__

    module = sys.modules.get(name)
    values = list(vars(module).items()) if type(module) is ModuleType else []
    own = ((key, value) for key, value in values if not str(key).startswith(("__", "@")))
    return frozenset((key, zlib.crc32(ascii(describe(value)).encode())) for key, value in own)


def print_location(name: str) -> None:
    """Print it as the last line, since a `sitecustomize` may print too."""
    print(f"\n{json.dumps(locate(name))}")
