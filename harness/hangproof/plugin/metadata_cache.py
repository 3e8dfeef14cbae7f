"""Read the installed packages' metadata once in a fork server, for all its ranks.

pytest reads all of it twice as it starts, to find plugins and the files whose asserts it rewrites.
This only saves time, and may go when pytest or importlib.metadata keeps what it has read.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from importlib.metadata import Distribution, PathDistribution, distributions
from typing import Any

_known: dict[tuple[str, object], Any] = {}


def fill() -> None:
    for package in distributions():
        with contextlib.suppress(Exception):  # pytest will meet it too, and say so
            points = _known[_key("entry_points", package)] = package.entry_points
            if any(point.group == "pytest11" for point in points):
                _known[_key("files", package)] = package.files


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Answer from the cache. Packages are still searched for, so one that the server did not see is read as usual."""
    names = [name for name in ("entry_points", "files") if name not in vars(PathDistribution)]
    for name in names:
        setattr(PathDistribution, name, _from_memory(name))
    try:
        yield
    finally:
        for name in names:
            delattr(PathDistribution, name)


def _from_memory(name: str) -> property:
    def get(package: Distribution) -> Any:
        key = _key(name, package)
        return _known[key] if key[1] and key in _known else getattr(Distribution, name).fget(package)

    return property(get)


def _key(name: str, package: Distribution) -> tuple[str, object]:
    return name, str(getattr(package, "_path", ""))
