"""Find a module without importing it. The supervisor asks this of the job's Python, which may not be its own."""

from __future__ import annotations

import importlib.util
import json
from typing import NamedTuple


class Location(NamedTuple):
    file: str | None  # None for a built-in module or a namespace package
    is_package: bool


def locate(name: str) -> Location | None:
    spec = importlib.util.find_spec(name)
    if spec is None:
        return None
    return Location(spec.origin if spec.has_location else None, bool(spec.submodule_search_locations))


def print_location(name: str) -> None:
    """Print it as the last line, since a `sitecustomize` may print too."""
    print(f"\n{json.dumps(locate(name))}")
