"""Find the fixtures of pytest's own plugins once in a fork server, for all its ranks.

A session looks for fixtures under each name that `dir` gives for each plugin: 2,000 names, and a fifth of a short test.
This only saves time, and may go when pytest lists its own fixtures.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from types import ModuleType

import pytest

_known: list[tuple[ModuleType, list[str]]] = []


def fill(plugins: Iterable[object]) -> None:
    kind = type(pytest.fixture(fill))  # a plain function before pytest 8.4, so that fewer names are left out
    for plugin in plugins:
        if isinstance(plugin, ModuleType) and "__dir__" not in vars(plugin):
            _known.append((plugin, [name for name, value in vars(plugin).items() if type(value) is kind]))


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Have `dir` give only those names."""
    for module, names in _known:
        vars(module)["__dir__"] = names.copy
    try:
        yield
    finally:
        for module, _ in _known:
            del vars(module)["__dir__"]
